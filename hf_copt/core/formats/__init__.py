"""How each model family writes its thinking, and how a prompt's format is found."""
