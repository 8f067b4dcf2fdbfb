"""Notices what a trace reads and writes in Python: guards for what it read, and effects that repeat what it wrote."""
