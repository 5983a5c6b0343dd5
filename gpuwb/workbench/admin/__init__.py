"""Checking an installation, and removing it."""
