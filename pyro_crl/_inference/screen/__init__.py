"""Step 1 for a screen: from many noisy columns and many experiments to the targets, and to each row's code."""
