"""The ways to reach the end of the prompts."""
