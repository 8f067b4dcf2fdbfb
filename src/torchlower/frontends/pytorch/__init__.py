"""PyTorch programs: `capture` makes the ATen graph, and `rules` lower it."""
