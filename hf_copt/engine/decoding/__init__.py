"""The decode loop and its steps."""
