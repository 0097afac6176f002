"""Plots, HTML tables and the report."""
