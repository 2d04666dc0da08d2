"""A model on disk: its files, its shards, and folders that appear whole."""
