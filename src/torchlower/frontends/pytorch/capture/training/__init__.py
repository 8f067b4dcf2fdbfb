"""Traces a forward pass, its backward pass and an optimizer's update as one program."""
