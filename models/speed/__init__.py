"""``python -m models speed``."""
