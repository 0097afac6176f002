"""Step 3: integrate out all that could fake an edge, which leaves a Gaussian likelihood of the weights."""
