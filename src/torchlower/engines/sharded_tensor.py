"""Tensors that live on a mesh of devices, of which one process may hold only a part."""

from typing import Any, Protocol

import torch

from torchlower.options import Split

Box = tuple[slice, ...]
aten = torch.ops.aten

_REMEDY = "save it with torchlower.save_checkpoint on every process, and load that where it is needed whole"


class Parts(Protocol):
    """An engine's handle on such a tensor."""

    mesh: Any
    array: Any
    shape: torch.Size
    split: Split
    box: Box  # the part that this process holds

    def read(self) -> torch.Tensor:
        """A copy of that part."""

    def write(self, part: torch.Tensor) -> None: ...


class ShardedTensor(torch.Tensor):
    """It has the whole tensor's shape. It can be traced, saved in a checkpoint and overwritten, and nothing else."""

    parts: Parts
    is_sharded = True
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, parts: Parts, dtype: torch.dtype, device: torch.device) -> "ShardedTensor":
        tensor = torch.Tensor._make_wrapper_subclass(cls, parts.shape, dtype=dtype, device=device)
        tensor.parts = parts
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        x, *rest = args
        if isinstance(x, ShardedTensor):
            if function in (aten.detach.default, aten.alias.default):
                return cls(x.parts, x.dtype, x.device)
            if function is aten.copy_.default:
                x.parts.write(_part_of(rest[0], x.parts).to(x.device, x.dtype))
                return x
            if function in (aten.zeros_like.default, aten.full_like.default, aten.clone.default):
                return x.parts.mesh.sharded(function(x.parts.read(), *rest, **(kwargs or {})), x.parts.split)
        raise RuntimeError(f"{function} needs a whole tensor, but this one is sharded over processes; {_REMEDY}")

    def __reduce_ex__(self, _: Any) -> Any:
        raise RuntimeError(f"a tensor that is sharded over processes cannot be pickled; {_REMEDY}")

    def __repr__(self) -> str:
        part = ", ".join(f"{span.start}:{span.stop}" for span in self.parts.box)
        return f"ShardedTensor(shape={list(self.shape)}, dtype={self.dtype}, local=[{part}])"


def _part_of(tensor: torch.Tensor, like: Parts) -> torch.Tensor:
    if not isinstance(tensor, ShardedTensor):
        return tensor.detach().expand(like.shape)[like.box]
    if (tensor.shape, tensor.parts.box) != (like.shape, like.box):
        raise RuntimeError(f"the tensor is already sharded over the processes in another way; {_REMEDY}")
    return tensor.parts.read()


def become(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Gives a tensor another's memory and class. It stays the object that its model and its optimizer know."""
    if isinstance(tensor, torch.nn.Parameter):
        value = torch.nn.Parameter(value, tensor.requires_grad)
        value._backward_hooks = tensor._backward_hooks
        value._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks
    vars(value).update({key: x for key, x in vars(tensor).items() if key not in ("parts", "_is_param")})
    try:
        torch.utils.swap_tensors(tensor, value)
    except RuntimeError as error:
        raise RuntimeError(
            "a tensor cannot move onto the mesh while a view of it, an autograd graph or an unsharded compiled "
            "function refers to it; delete those first"
        ) from error
