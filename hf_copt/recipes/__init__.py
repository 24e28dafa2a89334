"""Package the engine as a Hub recipe: in a folder, in a model's folder, or on the Hub."""
