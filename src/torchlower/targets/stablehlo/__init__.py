"""The StableHLO target. Its text holds only `stablehlo` and `func` operations, and `sdy` ones if it is sharded."""

from torchlower.targets.stablehlo.functions import write
from torchlower.targets.stablehlo.legalize import legalize

__all__ = ["legalize", "write"]
