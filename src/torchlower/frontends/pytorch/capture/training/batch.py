"""The arguments of one step."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchlower import trees
from torchlower.frontends.pytorch.capture.training.python.views import VALUES


@dataclass(frozen=True)
class Dimension:
    """A size that the user has declared dynamic, and its range."""

    name: str
    lower: int
    upper: int
    may_be_fixed: bool  # by the trace, as `Dim.AUTO` may


@dataclass(frozen=True)
class Axis:
    """A place in the batch whose size is `scale * dimension + offset`."""

    place: str
    dimension: Dimension
    scale: int = 1
    offset: int = 0

    def solve(self, size: int) -> int:
        return (size - self.offset) // self.scale

    def __str__(self) -> str:
        return f"{self.scale}*" * (self.scale != 1) + self.dimension.name + f"{self.offset:+}" * bool(self.offset)


@dataclass(frozen=True)
class Batch:
    inputs: Mapping[str, trees.Tree]
    positional: Sequence[str]
    leaves: Sequence[Any]  # tensors, and the integers that are dynamic
    values: Sequence[Any]  # as the caller gave them, one for each input
    axes: Sequence[Mapping[int, Axis]]  # for each leaf, those that are dynamic; an integer is its own axis 0

    def dynamic_axes(self) -> Iterator[tuple[Axis, int]]:
        """Each with its size in this batch."""
        for leaf, axes in zip(self.leaves, self.axes, strict=True):
            for at, axis in axes.items():
                yield axis, leaf.shape[at] if isinstance(leaf, torch.Tensor) else leaf

    def sizes(self) -> dict[Dimension, int]:
        return {axis.dimension: axis.solve(size) for axis, size in self.dynamic_axes()}

    def traits(self) -> list[Any]:
        """What a program is specialized to, of each leaf."""
        return [
            ([axes.get(at, size) for at, size in enumerate(x.shape)], x.dtype, x.device, x.requires_grad)
            if isinstance(x, torch.Tensor)
            else axes
            for x, axes in zip(self.leaves, self.axes, strict=True)
        ]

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
