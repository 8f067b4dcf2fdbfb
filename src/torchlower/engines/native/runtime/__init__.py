"""What runs the steps: the entry point, the thread pool, and the call from Python."""
