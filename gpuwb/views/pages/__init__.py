"""The content of each report."""
