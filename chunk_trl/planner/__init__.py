"""Traces the memory of a training step, and settles what `auto` means."""
