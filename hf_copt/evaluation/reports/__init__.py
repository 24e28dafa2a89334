"""Put a run's figures into words, tables and plots."""
