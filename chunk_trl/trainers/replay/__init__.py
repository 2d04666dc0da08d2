"""Holds a model to its base on the base's own samples, and measures how far it has moved from it on others."""
