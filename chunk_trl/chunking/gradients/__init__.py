"""Gradients for the active slices and no others: routing, sliced layers, the head, and where backward stops."""
