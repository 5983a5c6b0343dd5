"""One run on one machine."""
