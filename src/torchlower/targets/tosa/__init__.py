"""TOSA 1.0 in its base profiles. `legalize` expresses what TOSA lacks in what it has, and `write` prints that."""

from torchlower.targets.tosa.pipeline import legalize
from torchlower.targets.tosa.writer import write

__all__ = ["legalize", "write"]
