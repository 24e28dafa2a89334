"""CopT itself, in plain Python: no torch and no transformers. Every back end builds on it."""
