"""The record of how the live model answered, and the probe that asks a model."""
