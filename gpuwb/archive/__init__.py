"""Copies of reports and records outside the cluster."""
