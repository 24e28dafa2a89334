"""The back end for transformers' `generate`."""
