"""torchlower compiles PyTorch programs to MLIR, and runs them on XLA and IREE."""

from torchlower import extend
from torchlower.diagnostics.check import CheckReport, check
from torchlower.errors import ArgumentError, LoadError, LoweringError
from torchlower.frontends.pytorch.capture.quantized import integer_core
from torchlower.runtime.api import compile, lower
from torchlower.runtime.module import Module
from torchlower.runtime.saved.loading import load
from torchlower.runtime.training.checkpoint import load_checkpoint, save_checkpoint
from torchlower.runtime.training.step import train_step
from torchlower.sharding import Sharding
from torchlower.signature import Signature

__all__ = [
    "ArgumentError",
    "CheckReport",
    "LoadError",
    "LoweringError",
    "Module",
    "Sharding",
    "Signature",
    "check",
    "compile",
    "extend",
    "integer_core",
    "load",
    "load_checkpoint",
    "lower",
    "save_checkpoint",
    "train_step",
]
