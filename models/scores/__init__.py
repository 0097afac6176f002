"""Fits of those systems, scored against the truth."""
