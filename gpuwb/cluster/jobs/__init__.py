"""A test's Job and Lease."""
