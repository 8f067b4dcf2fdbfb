"""Engines load MLIR text and run it. Each is imported only when it is used."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from torchlower.errors import needs_extra
from torchlower.ir import TensorType

TARGET_OF_ENGINE = {"xla": "stablehlo", "iree": "linalg-on-tensors", "tosa": "tosa"}


@dataclass(frozen=True)
class Held:
    """The leading arguments that are the same tensors from call to call. An engine may take this as `held`."""

    count: int = 0
    updates: Mapping[int, int] = field(default_factory=dict)  # argument -> result that the engine may write over it


@dataclass(frozen=True)
class Plan:
    """What each device needs for one call, in bytes, and how many of each collective the partitioned program holds."""

    devices: int
    arguments: int
    results: int  # beyond those that are written over arguments
    temporaries: int
    collectives: Mapping[str, int]


class Executable(Protocol):
    def __call__(self, arguments: Sequence[torch.Tensor], /) -> list[torch.Tensor]:
        """Runs on contiguous tensors, outside autograd.

        The results are ready. Each shares memory with nothing, or is the very argument that it was written over.
        """


class Engine(Protocol):
    """Each engine's module has such a class, named `Engine`, whose keywords are the user's `engine_options`."""

    targets: tuple[str, ...]  # the dialects that it reads
    static_only: bool  # whether `load` needs static argument types

    def load(
        self,
        text: str,
        entry: str,
        arguments: Sequence[TensorType],
        results: Sequence[TensorType],
        weights: Sequence[np.ndarray] = (),
    ) -> Executable:
        """Compiles one function. It takes `weights`, which are kept, and then `arguments`.

        A failed assertion of the program, at this time or in a call, raises `ArgumentError` with its message.
        """


def get_engine(name: str, options: Mapping[str, Any] | None = None) -> Engine:
    if name not in TARGET_OF_ENGINE:
        raise ValueError(f"unknown engine {name!r}; the engines are {', '.join(TARGET_OF_ENGINE)}")
    with needs_extra(name, f"the engine '{name}'"):
        module = importlib.import_module(f"torchlower.engines.{name}")
    return module.Engine(**(options or {}))
