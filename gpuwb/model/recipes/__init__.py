"""Actions, recipes and their limits."""
