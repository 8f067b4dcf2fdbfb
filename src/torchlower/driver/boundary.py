"""Converts between a signature's types and those that a target's function really takes and gives."""

from collections.abc import Sequence

import torch

from torchlower.engines.engine import Executable
from torchlower.errors import ArgumentError
from torchlower.ir import DType, TensorType, sizes
from torchlower.signature import Signature, Slot
from torchlower.tensors import TORCH_DTYPES


def _narrowed(slot: Slot, tensor: torch.Tensor, type: TensorType) -> torch.Tensor:
    tensor = _viewed(tensor, slot.type.dtype.carrier)
    if slot.type.dtype.is_complex and not type.dtype.is_complex:
        tensor = torch.view_as_real(tensor)
    if type.is_static and tensor.shape != type.shape:  # TOSA has no empty tensors, and at most 6 dimensions
        tensor = tensor.reshape(type.shape) if tensor.numel() else tensor.new_zeros(type.shape)
    narrow = tensor.to(TORCH_DTYPES[type.dtype])
    if narrow.dtype == tensor.dtype:
        return narrow
    lost = narrow.isinf() & tensor.isfinite() if narrow.is_floating_point() else narrow.to(tensor.dtype) != tensor
    if lost.any():
        raise ArgumentError(
            f"argument '{slot.name}' holds {tensor[lost][0].item()}, which does not fit in {type.dtype}"
        )
    return narrow


def _widened(slot: Slot, tensor: torch.Tensor) -> torch.Tensor:
    if slot.type.numel == 0 and tensor.numel():
        return torch.empty(slot.type.shape, dtype=TORCH_DTYPES[slot.type.dtype])
    if slot.type.dtype.is_complex and not tensor.is_complex():
        pairs = tensor.reshape(*slot.type.shape, 2) if slot.type.is_static else tensor
        tensor = torch.view_as_complex(pairs.to(TORCH_DTYPES[slot.type.dtype.real]))
    if slot.type.is_static:
        tensor = tensor.reshape(slot.type.shape)
    return _viewed(tensor.to(TORCH_DTYPES[slot.type.dtype.carrier]), slot.type.dtype)


def _viewed(tensor: torch.Tensor, dtype: DType) -> torch.Tensor:
    return tensor if tensor.dtype is TORCH_DTYPES[dtype] else tensor.view(TORCH_DTYPES[dtype])


def adapt(
    executable: Executable, signature: Signature, arguments: Sequence[TensorType], results: Sequence[TensorType]
) -> Executable:
    """An executable in the signature's own types, from one that has `arguments` and `results`."""
    slots = (*signature.arguments, *signature.results)
    kinds = [(type.dtype, type.rank) for type in (*arguments, *results)]
    if kinds == [(slot.type.dtype, slot.type.rank) for slot in slots] and all(slot.type.numel != 0 for slot in slots):
        return executable
    observed = [size for slot in signature.arguments for size in (*slot.type.shape, slot.size or 0)]
    given, is_padded = sizes.symbols_in(*observed), len(results) > len(signature.results)

    def call(tensors: Sequence[torch.Tensor], /) -> list[torch.Tensor]:
        tensors = executable([_narrowed(*each) for each in zip(signature.arguments, tensors, arguments, strict=True)])
        counts = iter(tensors[len(signature.results) :])
        outputs = []
        for slot, tensor in zip(signature.results, tensors, strict=False):
            for axis, size in enumerate(slot.type.shape if is_padded else ()):
                if not sizes.symbols_in(size) <= given:
                    tensor = tensor.narrow(axis, 0, int(next(counts))).contiguous()
            outputs.append(_widened(slot, tensor))
        return outputs

    return call


def on_own_devices(executable: Executable, signature: Signature) -> Executable:
    """A GPU computes every result, those that eager gives on the host included."""

    def call(arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        results = zip(executable(arguments), signature.results, strict=True)
        return [x if slot.kind != "output" else x.to(slot.device) for x, slot in results]

    return executable if signature.device.type == "cpu" else call


def raising_failures(executable: Executable, messages: Sequence[str]) -> Executable:
    """Reads the leading result that `passes.checks` adds."""

    def call(arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        status, *results = executable(arguments)
        if status:
            raise ArgumentError(messages[int(status) - 1])
        return results

    return call if messages else executable


def after_checks(checks: Executable | None, executable: Executable) -> Executable:
    if checks is None:
        return executable

    def call(arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        checks(arguments)
        return executable(arguments)

    return call
