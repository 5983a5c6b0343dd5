"""The demo, and the simulated history that it shows."""
