"""From IR to MLIR text. Each folder here is one dialect, and defines a `Target`."""
