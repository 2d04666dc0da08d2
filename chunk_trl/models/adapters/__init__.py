"""Fits an adapter of any PEFT method to a model: its targets, its tokens, and how much it reaches."""
