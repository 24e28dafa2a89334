"""`hf-copt batch`: answer a file of prompts, into a file of replies."""
