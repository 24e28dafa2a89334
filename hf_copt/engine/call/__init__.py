"""The arguments and the result of a call."""
