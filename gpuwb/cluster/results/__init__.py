"""Records and Events in the cluster."""
