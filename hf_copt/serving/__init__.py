"""CopT on vLLM. Each step of a row is an ordinary request, so vLLM does all the scheduling."""
