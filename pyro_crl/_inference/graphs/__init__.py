"""Step 4: the posterior over graphs, given a Gaussian likelihood of the weights."""
