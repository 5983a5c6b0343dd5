"""One status for each GPU, from its failures, health, tests, incidents and quarantine. Every screen shows it."""
