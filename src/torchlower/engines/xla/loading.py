"""Compiles StableHLO text with XLA, and runs it on a CPU, a GPU or a mesh of either."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

from torchlower.engines import Executable, Held
from torchlower.engines.xla import cluster, cuda, memory
from torchlower.engines.xla.compiling import compile_text
from torchlower.engines.xla.host import HostExecutable
from torchlower.engines.xla.mesh import MeshExecutable, get_mesh
from torchlower.ir import TensorType
from torchlower.options import Partitioning
from torchlower.tensors import CPU, to_tensor

_LEAST_DONATED = 1 << 15  # bytes; less state than this stays where it is, and new values are copied to it


class Engine:
    """`options` are XLA's compiler options by name, and override those that tuning chose."""

    targets = ("stablehlo",)
    static_only = True

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self.options = dict(options or {})
        self._resident: dict[int, tuple[np.ndarray, Any]] = {}  # executables for different sizes share the weights

    def load(
        self,
        text: str,
        entry: str,
        arguments: Sequence[TensorType],
        results: Sequence[TensorType],
        weights: Sequence[np.ndarray] = (),
        held: Held | None = None,
        device: torch.device = CPU,
        partitioning: Partitioning | None = None,
        tuned: Mapping[str, Any] | None = None,
    ) -> Executable:
        held = held or Held()
        shapes = [*(weight.shape for weight in weights), *(argument.shape for argument in arguments)]

        def compiled(devices: Sequence[Any], held: Held) -> Any:
            updates = {len(weights) + at: result for at, result in held.updates.items()}
            return compile_text(text, entry, shapes, updates, devices, {**(tuned or {}), **self.options})

        if partitioning:
            mesh = get_mesh(partitioning.mesh, device.type)
            buffers = self._upload(weights, functools.partial(mesh.scatter, split=()))
            return MeshExecutable(compiled(mesh.devices, held), mesh, buffers, partitioning, held)
        if device.type == "cuda":
            gpu = cuda.xla_device(device)
            buffers = self._upload(weights, functools.partial(cuda.to_buffer, device=gpu))
            return cuda.CudaExecutable(compiled([gpu], Held()), gpu, buffers)
        written = sum(arguments[at].numel * arguments[at].dtype.numpy.itemsize for at in held.updates)
        held = held if written >= _LEAST_DONATED else Held(held.count)
        (host,) = cluster.own_cpu_devices(1)
        buffers = self._upload(weights, functools.partial(memory.to_buffer, device=host))
        is_wide = any(t.dtype.real.bits == 64 for t in (*arguments, *results))
        return HostExecutable(compiled([host], held), host, buffers, is_wide, held)

    def _upload(self, weights: Sequence[np.ndarray], put: Callable[[torch.Tensor], Any]) -> list[Any]:
        with jax.enable_x64(True):
            for weight in weights:
                if id(weight) not in self._resident:
                    self._resident[id(weight)] = weight, put(to_tensor(weight))
        return [self._resident[id(weight)][1] for weight in weights]
