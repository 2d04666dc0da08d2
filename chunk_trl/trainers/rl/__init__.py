"""Trainers that learn from their model's own answers."""
