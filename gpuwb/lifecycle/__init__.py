"""Changes to a node's service: quarantine, release, labels and taints."""
