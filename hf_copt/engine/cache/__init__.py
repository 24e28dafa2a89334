"""Cache layers that can be replayed, restored and pruned."""
