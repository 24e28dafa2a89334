"""The `hf-copt` command."""
