"""What the commands need of a model, and its two adapters: transformers and vLLM."""
