"""What runs inside vLLM's engine and workers. Only this package wraps private names of vLLM."""
