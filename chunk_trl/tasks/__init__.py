"""Preprocessing and metrics of the task recipes."""
