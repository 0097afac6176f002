"""Rows with measurement noise: whether they have it, and codes from which the graphs can be weighed."""
