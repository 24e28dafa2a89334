"""The Python entry points: the plugin, the pipeline, `generate_bounded`, `document_inputs`, `ask` and `chat`."""
