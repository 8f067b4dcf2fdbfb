"""What one process among several holds and feeds. In a single process, none of this changes anything."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torchlower.engines.engine import default_engine, get_engine
from torchlower.engines.sharded_tensor import ShardedTensor, become
from torchlower.errors import ArgumentError
from torchlower.options import MeshAxes, Split
from torchlower.sharding import Sharding, input_splits
from torchlower.tensors import CPU, lacks_values

_JOINED: list[Any] = []


def mesh_for(axes: MeshAxes, tensors: Iterable[Any]) -> Any:
    """The mesh of the kind of device that the tensors are on. The first one joins the processes."""
    device_type = "cuda" if any(getattr(x, "is_cuda", False) for x in tensors) else CPU.type
    mesh = get_engine(default_engine(device_type=device_type, sharded=True)).mesh(axes, device_type)
    if mesh.processes > 1 and not _JOINED:
        _JOINED.append(mesh)
    return mesh


def joined_mesh() -> Any:
    """Any mesh over several processes that this one has been part of."""
    return next(iter(_JOINED), None)


def as_whole(mesh: Any, part: Any, split: Split) -> Any:
    """The input that the processes make together, each from its own part."""
    is_part = isinstance(part, torch.Tensor) and not isinstance(part, ShardedTensor) and part.ndim == len(split)
    return mesh.sharded(part, split) if is_part and mesh.is_partial(split) else part


def whole_examples(mesh: Any, sharding: Sharding, examples: Any) -> Any:
    """Example inputs of the shapes that those of all processes have together."""
    tensors = [(f"args{pytree.keystr(path[1:])}", x) for path, x in pytree.tree_leaves_with_path(examples)]
    ranks = [(name, x.ndim) for name, x in tensors if isinstance(x, torch.Tensor)]
    splits = iter(input_splits(sharding, ranks) if mesh.processes > 1 else [()] * len(ranks))

    def whole(x: torch.Tensor) -> torch.Tensor:
        split = next(splits)
        return x.new_zeros(mesh.whole_shape(x.shape, split)) if mesh.is_partial(split) else x

    return pytree.tree_map_only(torch.Tensor, whole, examples)


def require_equal(mesh: Any, tensors: Mapping[str, torch.Tensor]) -> None:
    """Copies that start out different would stay so, and no process would have the model that was trained."""
    if mesh.processes == 1:
        return
    sums = [0 if lacks_values(tensor) else _checksum(tensor) for tensor in tensors.values()]
    counts = [count for (count,) in mesh.from_everyone([len(sums)])]
    if len(set(counts)) > 1:
        raise ArgumentError(f"the processes hold different numbers of tensors: {counts}")
    for name, *values in zip(tensors, *mesh.from_everyone([*sums, 0]), strict=False):
        if len(set(values)) > 1:
            remedy = "give each the same seed before building the model, or load the same checkpoint"
            raise ArgumentError(f"the processes hold different values of '{name}'; {remedy}")


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()) >> 1


def keep_own_parts(mesh: Any, tensors: Sequence[tuple[torch.Tensor, Split]]) -> None:
    """Frees what other processes hold of each tensor."""
    for tensor, split in tensors:
        if mesh.is_partial(split) and not lacks_values(tensor):
            become(tensor, own_part(mesh, tensor, split))


def own_part(mesh: Any, tensor: torch.Tensor, split: Split) -> torch.Tensor:
    """A copy that stays on the devices."""
    if isinstance(tensor, ShardedTensor):
        return tensor.detach().clone()
    return mesh.sharded(tensor.detach()[mesh.box(tensor.shape, split)], split)
