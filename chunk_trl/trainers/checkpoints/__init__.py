"""Checkpoints that appear whole, and resumes that check what they load."""
