"""Rewrites from IR to IR. Each takes a graph and returns a new one."""
