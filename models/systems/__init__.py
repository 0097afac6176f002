"""Systems whose truth is known. Each function takes the number of a draw, and gives the same data for it."""
