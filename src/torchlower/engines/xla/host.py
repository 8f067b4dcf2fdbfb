"""Runs an executable on one CPU device, in PyTorch's own memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import torch

from torchlower.engines.xla.cluster import refuse_forked_child
from torchlower.engines.xla.memory import Shared, abandon, from_buffer, readable, to_buffer, writable


class HostExecutable:
    def __init__(
        self, loaded: Any, device: Any, weights: list[Any], is_wide: bool, resident: int, donated: Mapping[int, int]
    ) -> None:
        self._loaded, self._device, self._weights, self._is_wide = loaded, device, weights, is_wide
        self._resident, self.donated = resident, donated
        self._bound: tuple[list[int], list[Shared | None]] = [], []  # the resident tensors' addresses and buffers

    def __call__(self, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        refuse_forked_child()
        if not self._is_wide:
            return self._run(arguments)
        with jax.enable_x64(True):
            return self._run(arguments)

    def _run(self, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        device, count, buffers = self._device, self._resident, list(self._weights)
        if count:
            shared = self._share(arguments[:count])
            buffers += [s.buffer if s else to_buffer(x, device) for s, x in zip(shared, arguments, strict=False)]
        for argument in arguments[count:]:
            buffers.append(to_buffer(argument, device))
        if self.donated:
            return self._overwrite(arguments, shared, buffers)
        return [from_buffer(shards[0]) for shards in self._execute(buffers)]

    def _execute(self, buffers: list[Any]) -> Any:
        return self._loaded.execute_sharded(buffers).disassemble_into_single_device_arrays()

    def _share(self, tensors: Sequence[torch.Tensor]) -> list[Shared | None]:
        addresses, shared = self._bound
        if addresses != [Shared.losses, *map(torch.Tensor.data_ptr, tensors)]:
            updates = self.donated
            shared = [(writable if at in updates else readable)(x, self._device) for at, x in enumerate(tensors)]
            self._bound = [Shared.losses, *map(torch.Tensor.data_ptr, tensors)], shared
        return shared

    def _overwrite(self, arguments: Sequence[torch.Tensor], shared: list[Any], buffers: list[Any]) -> list[Any]:
        donated = [(at, result) for at, result in self.donated.items() if shared[at]]
        try:
            results = self._execute(buffers)
            for at, result in donated:
                shared[at].buffer = results[result][0]
            results[0][0].block_until_ready()  # the results of one call become ready together
        except BaseException as error:
            if not any(buffers[len(self._weights) + at].is_deleted() for at, _ in donated):
                raise
            for at, _ in donated:
                abandon(arguments[at])
            raise RuntimeError(
                f"the call failed while it was overwriting its state, which is no longer good and now holds NaN or 0; "
                f"load a checkpoint before going on. The cause was {type(error).__name__}: {error}"
            ) from error
        for at, result in donated:
            results[result] = arguments[at]
        return [from_buffer(result[0]) if type(result) is list else result for result in results]
