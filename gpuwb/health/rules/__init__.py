"""How observations of a GPU come to one health state."""
