"""Prove by inference that a folder holds the model that trained."""
