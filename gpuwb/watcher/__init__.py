"""Automatic tests of GPUs that turn unhealthy."""
