"""Which nodes a campaign tests, and when."""
