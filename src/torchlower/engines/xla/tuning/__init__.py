"""Rewrites that make a graph faster on XLA. They are chosen by shape and device, never by model."""
