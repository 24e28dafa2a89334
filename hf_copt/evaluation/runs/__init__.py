"""Generate a run's replies, and store them."""
