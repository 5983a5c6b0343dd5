"""RBAC and manifests."""
