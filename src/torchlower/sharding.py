"""`torchlower.Sharding`: what the user says about a mesh of devices."""

import difflib
import fnmatch
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchlower.errors import LoweringError
from torchlower.options import MeshAxes, Split

_AXIS_NAME = re.compile(r"[\w .-]+", re.ASCII)  # XLA aborts the process on a name that MLIR has to escape


@dataclass(frozen=True)
class Sharding:
    """A mesh of devices, and how inputs and parameters lie on it. What it does not name is whole on every device.

    A placement is a `Shard(dim)` or a `Replicate()` of `torch.distributed.tensor` for each axis of the mesh. `inputs`
    has one for each input tensor in order, or a single one for all. `parameters` has one for each pattern of names,
    and the first pattern that matches counts.
    """

    mesh: Mapping[str, int]
    inputs: Sequence[Any] = ()
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.mesh, Mapping) or not self.mesh:
            raise _refusal(f"the mesh must be a dict of sizes by axis, such as {{'data': 4}}, but is {self.mesh!r}")
        for name, size in self.mesh.items():
            if not isinstance(name, str) or not _AXIS_NAME.fullmatch(name):
                raise _refusal(f"the name of an axis may hold only ASCII letters, digits, spaces and '_-.': {name!r}")
            if type(size) is not int or size < 1:
                raise _refusal(f"the mesh's axis {name!r} needs a positive size, but has {size!r}")
        if not isinstance(self.inputs or (), list | tuple) or not isinstance(self.parameters or {}, Mapping):
            raise _refusal("inputs must be a list of placements, and parameters a dict of them by pattern")
        for name, kind in (("mesh", dict), ("inputs", tuple), ("parameters", dict)):
            object.__setattr__(self, name, kind(getattr(self, name) or ()))
        for label, placement in (*enumerate(self.inputs), *self.parameters.items()):
            self._dimensions(placement, f"inputs[{label}]" if isinstance(label, int) else f"the pattern {label!r}")

    def _dimensions(self, placement: Any, owner: str) -> list[int | None]:
        """The dimension that each axis of the mesh shards."""
        from torch.distributed.tensor import Replicate, Shard  # slow to import, and the user has done so already

        if placement is None:
            return [None] * len(self.mesh)
        parts = list(placement) if isinstance(placement, list | tuple) else [placement]
        if len(parts) != len(self.mesh) or any(type(part) not in (Shard, Replicate) for part in parts):
            needed = f"one Shard(dim) or Replicate() for each axis of the mesh ({', '.join(self.mesh)})"
            raise _refusal(f"{owner} needs {needed}, but has {placement!r}")
        return [part.dim if isinstance(part, Shard) else None for part in parts]


def _refusal(reason: str) -> LoweringError:
    return LoweringError(reason, "options")


def mesh_axes(sharding: Sharding) -> MeshAxes:
    if not isinstance(sharding, Sharding):
        raise _refusal(f"sharding must be a torchlower.Sharding, but is a {type(sharding).__name__}")
    return tuple(sharding.mesh.items())


def piece_count(mesh: MeshAxes, axes: Iterable[str]) -> int:
    return math.prod(dict(mesh)[axis] for axis in axes)


def _split(sharding: Sharding, placement: Any, name: str, rank: int) -> Split:
    dimensions = dict(zip(sharding.mesh, sharding._dimensions(placement, name), strict=True))
    for dimension in dimensions.values():
        if dimension is not None and not -rank <= dimension < rank:
            raise _refusal(f"{name} has {rank} dimensions, so it cannot be sharded by Shard({dimension})")
    split = tuple(
        tuple(axis for axis, sharded in dimensions.items() if sharded in (at, at - rank)) for at in range(rank)
    )
    return split if any(split) else ()


def check_divides(mesh: MeshAxes, split: Split, name: str, shape: Sequence[Any]) -> None:
    for dimension, (size, axes) in enumerate(zip(shape, split, strict=False)):
        if isinstance(size, int) and size % (count := piece_count(mesh, axes)):
            over = f"the {count} devices along the mesh's {' and '.join(map(repr, axes))}"
            raise _refusal(f"dimension {dimension} of '{name}' has size {size}, which does not divide among {over}")


def input_splits(sharding: Sharding, ranks: Sequence[tuple[str, int]]) -> list[Split]:
    """One for each input tensor, given its name and rank."""
    placements = sharding.inputs
    if len(placements) <= 1:
        placements = [placements[0] if placements and (rank or len(ranks) == 1) else None for _, rank in ranks]
    if len(placements) != len(ranks):
        names = ", ".join(name for name, _ in ranks)
        raise _refusal(f"the sharding places {len(placements)} inputs, but there are {len(ranks)} tensors ({names})")
    return [_split(sharding, each, f"'{name}'", rank) for each, (name, rank) in zip(placements, ranks, strict=True)]


def parameter_splits(sharding: Sharding, parameters: Iterable[tuple[str, torch.Tensor]]) -> dict[int, Split]:
    """By the `id` of each parameter that a pattern matches. A tied one is matched under any of its names."""
    parameters, mesh, splits = list(parameters), mesh_axes(sharding), dict[int, Split]()
    for pattern, placement in sharding.parameters.items():
        matches = [(name, tensor) for name, tensor in parameters if fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            nearest = difflib.get_close_matches(pattern, [name for name, _ in parameters], 1, 0)
            hint = f"the nearest name is '{nearest[0]}'" if nearest else "the model has none"
            raise _refusal(f"the pattern {pattern!r} matches no parameter; {hint}")
        for name, tensor in matches:
            if id(tensor) not in splits:
                splits[id(tensor)] = _split(sharding, placement, f"'{name}'", tensor.ndim)
                check_divides(mesh, splits[id(tensor)], name, tensor.shape)
    return splits
