"""What runs in vLLM's API server, and the command line that starts it."""
