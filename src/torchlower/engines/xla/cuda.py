"""Runs an executable on one GPU, in PyTorch's own memory.

Tensors cross by DLPack's protocol, in which the reader names its stream and the owner makes that stream wait for its
own. So XLA starts after the work that PyTorch has queued, and PyTorch's later work starts after XLA's results.
"""

from collections.abc import Sequence
from typing import Any

import jax
import torch

from torchlower.engines.xla import cluster
from torchlower.errors import LoweringError
from torchlower.tensors import to_array

_ALIGNMENT = 256  # bytes; XLA's kernels assume it of their arguments


def xla_device(device: torch.device) -> Any:
    devices = [each for each in cluster.cuda_devices() if each.process_index == each.client.process_index()]
    index = torch.cuda.current_device() if device.index is None else device.index
    found = next((each for each in devices if each.local_hardware_id == index), None)
    if found is None:
        raise LoweringError(f"XLA does not see the GPU {device}; it has {devices}", "engine")
    return found


def to_buffer(tensor: torch.Tensor, device: Any) -> Any:
    """A tensor on the host, such as a random key or an optimizer's step count, is uploaded."""
    if tensor.is_cpu:
        return jax.device_put(to_array(tensor).copy(), device)
    tensor = tensor.detach()
    with torch.cuda.device(tensor.device):
        return jax.dlpack.from_dlpack(tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor)


class CudaExecutable:
    """State is computed apart, and the caller copies it back on the GPU."""

    def __init__(self, loaded: Any, device: Any, weights: list[Any]) -> None:
        self._loaded, self._device, self._weights = loaded, device, weights

    def __call__(self, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        cluster.refuse_forked_child()
        with jax.enable_x64(True):
            buffers = [to_buffer(argument, self._device) for argument in arguments]
            results = self._loaded.execute_sharded(self._weights + buffers).disassemble_into_single_device_arrays()
            return [torch.from_dlpack(shards[0]) for shards in results]
