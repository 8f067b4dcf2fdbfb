"""torchlower compiles PyTorch programs to MLIR, and runs them on XLA and IREE."""

from torchlower.errors import ArgumentError, LoweringError
from torchlower.runtime.api import compile, lower
from torchlower.runtime.module import Module
from torchlower.signature import Signature

__all__ = ["ArgumentError", "LoweringError", "Module", "Signature", "compile", "lower"]
