"""Step 1: from the columns to codes, a warm flow and the targets, all without a graph."""
