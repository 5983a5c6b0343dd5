"""Analyses of the history."""
