"""Measure CopT on a user's prompts, and choose its thresholds. The public entries are `evaluate` and `calibrate`."""
