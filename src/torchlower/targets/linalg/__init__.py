"""Linalg on tensors, in upstream dialects only."""

from torchlower.targets.linalg.legalization import legalize
from torchlower.targets.linalg.module import write

__all__ = ["legalize", "write"]
