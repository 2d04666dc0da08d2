"""Weights that rest in host memory or on disk, and are on the device only while their layer runs.

The check's fresh process uses this package, hence the relative imports.
"""
