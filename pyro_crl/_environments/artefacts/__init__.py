"""Numbers in a table that are no measurements."""
