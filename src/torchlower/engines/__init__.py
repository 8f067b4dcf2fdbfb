"""Engines load MLIR text and run it. Each is imported only when it is used."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from torchlower.errors import needs_extra
from torchlower.ir import TensorType

TARGET_OF_ENGINE = {"xla": "stablehlo", "iree": "linalg-on-tensors", "tosa": "tosa"}


class Executable(Protocol):
    def __call__(self, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Runs on contiguous tensors that need no gradient. The results are ready, and share memory with nothing."""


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
        """Compiles one function. It takes `weights`, which are copied and kept, and then `arguments`.

        A failed assertion of the program, at this time or in a call, raises `ArgumentError` with its message.
        """


def get_engine(name: str, options: Mapping[str, Any] | None = None) -> Engine:
    if name not in TARGET_OF_ENGINE:
        raise ValueError(f"unknown engine {name!r}; the engines are {', '.join(TARGET_OF_ENGINE)}")
    with needs_extra(name, f"the engine '{name}'"):
        module = importlib.import_module(f"torchlower.engines.{name}")
    return module.Engine(**(options or {}))
