"""Records, verdicts and Events."""
