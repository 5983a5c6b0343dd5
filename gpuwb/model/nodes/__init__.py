"""What is remembered of a node between tests."""
