"""A whole training step as one compiled program."""
