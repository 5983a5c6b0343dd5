"""Which GPUs a run covers, and what is known of GPUs in general."""
