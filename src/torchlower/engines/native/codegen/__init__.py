"""How a kernel is written: a small vector language that prints LLVM IR, and arithmetic in it."""
