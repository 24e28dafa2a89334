"""Choose CopT's options from a run's figures."""
