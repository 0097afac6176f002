"""Fitting: initialise, SVI, Laplace and graphs, in that order. :mod:`.fit` runs them."""
