"""Where the runner runs: in a campaign's Job, before a workload, or on a bare machine."""
