"""Nodes, their GPUs and their tenants."""
