"""From images, or whatever a network reads, to codes."""
