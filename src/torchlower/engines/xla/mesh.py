"""Moves tensors onto a mesh of devices and back, and runs a partitioned executable there."""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import NamedSharding, PartitionSpec

from torchlower.engines.sharded_tensor import Box, ShardedTensor
from torchlower.engines.xla import cluster, cuda
from torchlower.engines.xla.memory import from_buffer
from torchlower.errors import ArgumentError, LoweringError
from torchlower.options import MeshAxes, Partitioning, Split
from torchlower.tensors import to_array

_LAUNCH = threading.RLock()  # two programs that each hold some of the devices would wait for each other
MESHES: dict[tuple[MeshAxes, str], "Mesh"] = {}


def get_mesh(axes: MeshAxes, kind: str) -> "Mesh":
    with _LAUNCH:
        if (axes, kind) not in MESHES:
            MESHES[axes, kind] = Mesh(axes, kind)
        return MESHES[axes, kind]


class Mesh:
    """Each process holds one box of every tensor, which in a single process is all of it."""

    def __init__(self, axes: MeshAxes, kind: str) -> None:
        names, sizes = zip(*axes, strict=True)
        self.processes = cluster.process_count()
        self._across = dict(zip(names, _processes_along(sizes, self.processes), strict=True))
        self.devices = cluster.mesh_devices(math.prod(sizes), kind)
        self.rank = self.devices[0].client.process_index()
        self._places = dict(zip(names, np.unravel_index(self.rank, list(self._across.values())), strict=True))
        self._mesh = jax.sharding.Mesh(np.array(self.devices).reshape(sizes), names)
        self._pieces = functools.lru_cache(4096)(self._find_pieces)

    def _sharding(self, split: Split) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(*(axes or None for axes in split)))

    def whole_shape(self, part: Sequence[int], split: Split) -> torch.Size:
        counts = [math.prod(self._across[axis] for axis in axes) for axes in split] or [1] * len(part)
        return torch.Size(size * count for size, count in zip(part, counts, strict=True))

    def shape_of(self, piece: Sequence[int], split: Split) -> list[int]:
        """The whole shape, from that of one device's piece."""
        counts = [math.prod(self._mesh.shape[axis] for axis in axes) for axes in split] or [1] * len(piece)
        return [size * count for size, count in zip(piece, counts, strict=True)]

    def is_partial(self, split: Split) -> bool:
        return any(self._across[axis] > 1 for axes in split for axis in axes)

    def is_first_holder(self, split: Split) -> bool:
        """Whether no process of a lower rank has the same box."""
        return not any(place for axis, place in self._places.items() if all(axis not in axes for axes in split))

    def box(self, shape: Sequence[int], split: Split) -> Box:
        return self._pieces(tuple(shape), split)[0]

    def _find_pieces(self, shape: tuple[int, ...], split: Split) -> tuple[Box, dict[Any, Box]]:
        """This process's box, and each of its devices' piece of that box."""
        indices = self._sharding(split).addressable_devices_indices_map(shape)
        spans = {d: [range(size)[at] for size, at in zip(shape, index, strict=True)] for d, index in indices.items()}
        by_axis = zip(*spans.values(), strict=True)
        box = tuple(slice(min(s.start for s in each), max(s.stop for s in each)) for each in by_axis)
        return box, {
            device: tuple(slice(s.start - b.start, s.stop - b.start) for s, b in zip(span, box, strict=True))
            for device, span in spans.items()
        }

    def scatter(self, part: torch.Tensor, split: Split) -> Any:
        """The array may read the tensor's own memory, but never writes to it."""
        shape, part = tuple(self.whole_shape(part.shape, split)), part.detach()
        with jax.enable_x64(True):
            pieces = [_put(part[piece], device) for device, piece in self._pieces(shape, split)[1].items()]
            return jax.make_array_from_single_device_arrays(shape, self._sharding(split), pieces)

    def gather(self, pieces: Sequence[Any], split: Split, shape: Sequence[int]) -> torch.Tensor:
        if not split:
            return _take(pieces[0])
        box, places = self._pieces(tuple(shape), split)
        part = _take(pieces[0]).new_empty([span.stop - span.start for span in box])
        for piece in pieces:
            part[places[piece.device]] = _take(piece)
        return part

    def join(self, pieces: Sequence[Any], split: Split, shape: Sequence[int]) -> Any:
        with jax.enable_x64(True):
            return jax.make_array_from_single_device_arrays(tuple(shape), self._sharding(split), list(pieces))

    def sharded(self, part: torch.Tensor, split: Split) -> ShardedTensor:
        """A tensor of which `part` is this process's box. It shares no memory with `part`."""
        return ShardedTensor(_Parts(self, split, part), part.dtype, part.device)

    def from_everyone(self, numbers: Sequence[int]) -> list[list[int]]:
        """Each process's 32-bit numbers, by rank. It returns only once all have given theirs."""
        if self.processes == 1:
            return [list(numbers)]
        each = len(self.devices) // self.processes
        rows = self.scatter(torch.tensor([list(numbers)] * each, dtype=torch.int32), (self._mesh.axis_names, ()))
        with launching(self):
            return list(np.asarray(_replicator(self._sharding(()))(rows).addressable_data(0))[::each].tolist())


@functools.cache
def _replicator(everywhere: NamedSharding) -> Any:
    return jax.jit(lambda rows: rows, out_shardings=everywhere)


def _processes_along(sizes: Sequence[int], processes: int) -> list[int]:
    """Processes take the mesh's devices in order, so they lie along its first axes."""
    counts, left = [], processes
    for size in sizes:
        if size % left and left % size:
            reason = (
                f"a mesh of shape {list(sizes)} cannot be divided into {processes} equal blocks, one for each process"
            )
            raise LoweringError(f"{reason}; they are laid along its first axes", "options")
        counts.append(min(size, left))
        left //= counts[-1]
    return counts


def _put(piece: torch.Tensor, device: Any) -> Any:
    if piece.is_cuda:
        return jax.device_put(cuda.to_buffer(piece.contiguous(), device), device, may_alias=False)
    return jax.device_put(to_array(piece), device)


def _take(piece: Any) -> torch.Tensor:
    return from_buffer(piece) if piece.device.platform == "cpu" else cuda.to_tensors([piece])[0]


@contextlib.contextmanager
def launching(mesh: Mesh) -> Iterator[None]:
    cluster.refuse_forked_child()
    try:
        with _LAUNCH, jax.enable_x64(True):
            yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if mesh.processes == 1:
            raise
        raise RuntimeError(
            f"process {mesh.rank} of {mesh.processes} cannot go on, most likely because another one has died. Its "
            f"state is no longer good; start all of them again from the last checkpoint. XLA says: {error}"
        ) from error


class _Parts:
    def __init__(self, mesh: Mesh, split: Split, part: torch.Tensor) -> None:
        self.mesh, self.split, self.shape = mesh, split, mesh.whole_shape(part.shape, split)
        self.box = mesh.box(self.shape, split)
        self.write(part)

    def read(self) -> torch.Tensor:
        part = self.mesh.gather([shard.data for shard in self.array.addressable_shards], self.split, self.shape)
        return part if self.split else part.clone()

    def write(self, part: torch.Tensor) -> None:
        self.array = self.mesh.scatter(part.detach().clone(memory_format=torch.contiguous_format), self.split)


class MeshExecutable:
    """A sharded tensor stays on the devices. Any other is whole, and is sharded for each call."""

    def __init__(
        self, loaded: Any, mesh: Mesh, weights: list[Any], layout: Partitioning, donated: Mapping[int, int]
    ) -> None:
        self._loaded, self._mesh, self._weights, self._donated = loaded, mesh, weights, donated
        self._splits, self._result_splits = layout.arguments[len(weights) :], dict(enumerate(layout.results))

    def _array(self, x: torch.Tensor, split: Split) -> Any:
        mesh = self._mesh
        if not isinstance(x, ShardedTensor):
            return mesh.scatter(x[mesh.box(x.shape, split)], split)
        if (x.parts.mesh, x.parts.split) != (mesh, split):
            raise ArgumentError(f"{x!r} was sharded by another sharding; load it from a checkpoint with this one")
        return x.parts.array

    def __call__(self, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        mesh, arrays = self._mesh, list(map(self._array, arguments, self._splits))
        replaced = {result: arguments[argument] for argument, result in self._donated.items()}
        with launching(mesh):
            results = self._loaded.execute_sharded(self._weights + arrays).disassemble_into_single_device_arrays()
            jax.block_until_ready(results)
        tensors = []
        for at, pieces in enumerate(results):
            old: Any = replaced.get(at)
            split = self._result_splits.get(at, ())
            if isinstance(old, ShardedTensor):
                old.parts.array = mesh.join(pieces, split, old.shape)
                tensors.append(old)
            else:
                shape = mesh.shape_of(pieces[0].shape, split)
                part = mesh.gather(pieces, split, shape)
                tensors.append(mesh.sharded(part, split) if mesh.is_partial(split) else part)
        return tensors
