"""Real Kubernetes servers, on loopback."""
