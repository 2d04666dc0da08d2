"""A finished model on disk: its fingerprint, its merge, its check and its GGUF file."""
