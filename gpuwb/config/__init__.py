"""Settings, and AMD's test configuration."""
