"""torchlower compiles PyTorch programs to MLIR, and runs them."""

from torchlower import extend
from torchlower.api import compile, lower
from torchlower.building import build, load
from torchlower.diagnostics.check import CheckReport, check
from torchlower.diagnostics.reports import reporter as _reporter  # noqa: F401  (it registers itself)
from torchlower.driver.module import Module
from torchlower.errors import ArgumentError, LoadError, LoweringError
from torchlower.frontends.pytorch.capture.quantized import integer_core
from torchlower.generation import generator
from torchlower.serialization.checkpoints import load_checkpoint, save_checkpoint
from torchlower.sharding import Sharding
from torchlower.signature import Signature
from torchlower.training.step import train_step

__all__ = [
    "ArgumentError",
    "CheckReport",
    "LoadError",
    "LoweringError",
    "Module",
    "Sharding",
    "Signature",
    "build",
    "check",
    "compile",
    "extend",
    "generator",
    "integer_core",
    "load",
    "load_checkpoint",
    "lower",
    "save_checkpoint",
    "train_step",
]
