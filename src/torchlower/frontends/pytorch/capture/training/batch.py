"""The arguments of one step."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchlower import trees
from torchlower.frontends.pytorch.capture.training.python.views import VALUES


@dataclass(frozen=True)
class Batch:
    inputs: Mapping[str, trees.Tree]
    positional: Sequence[str]
    leaves: Sequence[torch.Tensor]
    values: Sequence[Any]  # as the caller gave them, one for each input

    def names(self) -> list[str]:
        return [leaf for name, tree in self.inputs.items() for leaf in tree.leaf_names(name)]

    def parts(self, values: Iterable[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """In arguments that are nested as this batch is: the containers, the other objects, and the plain values."""
        parts: tuple[list[Any], list[Any], list[Any]] = [], [], []
        pending = [pair for pair in zip(self.inputs.values(), values, strict=True) if pair[0].kind != "leaf"]
        for tree, value in pending:
            if tree.kind == "constant":
                parts[2 if isinstance(value, VALUES) else 1].append(value)
            elif tree.kind != "leaf":
                parts[0].append(value)
                items = vars(value).values() if tree.kind == "object" else trees.items_of(value)
                pending += zip(tree.children, items or (), strict=True)
        return parts
