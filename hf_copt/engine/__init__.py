"""The decoding engine. It imports only torch, transformers and its own flat siblings, so that it can be copied
into a Hub recipe as it stands."""
