"""Compiles a function for the devices that it runs on, and puts its weights there."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

from torchlower.engines.engine import Code, Executable
from torchlower.engines.xla import cluster, cuda, memory
from torchlower.engines.xla.compiling import compile_text, mesh_options
from torchlower.engines.xla.host import HostExecutable
from torchlower.engines.xla.mesh import MeshExecutable, get_mesh
from torchlower.tensors import to_tensor

_LEAST_DONATED = 1 << 15  # bytes; less state than this stays where it is, and new values are copied to it


class Loader:
    def __init__(self) -> None:
        self._resident: dict[int, tuple[np.ndarray, Any]] = {}  # executables for different sizes share the weights

    def load(self, code: Code, options: Mapping[str, Any]) -> Executable:
        cluster.refuse_forked_child()
        weights, arguments, donated = code.weights, code.arguments, code.donated
        shapes = [*(weight.shape for weight in weights), *(argument.shape for argument in arguments)]

        def compiled(devices: Sequence[Any], donated: Mapping[int, int]) -> Any:
            aliases = {len(weights) + at: result for at, result in donated.items()}
            return compile_text(code.text, code.entry, shapes, aliases, devices, {**mesh_options(code), **options})

        if code.partitioning:
            mesh = get_mesh(code.partitioning.mesh, code.device.type)
            buffers = self._upload(weights, functools.partial(mesh.scatter, split=()))
            return MeshExecutable(compiled(mesh.devices, donated), mesh, buffers, code.partitioning, donated)
        if code.device.type == "cuda":
            gpu = cuda.xla_device(code.device)
            buffers = self._upload(weights, functools.partial(cuda.to_buffer, device=gpu))
            return cuda.CudaExecutable(compiled([gpu], {}), gpu, buffers)
        if sum(arguments[at].numel * arguments[at].dtype.numpy.itemsize for at in donated) < _LEAST_DONATED:
            donated = {}
        (host,) = cluster.own_cpu_devices(1)
        buffers = self._upload(weights, functools.partial(memory.to_buffer, device=host))
        is_wide = any(t.dtype.real.bits == 64 for t in (*arguments, *code.results))
        return HostExecutable(compiled([host], donated), host, buffers, is_wide, code.resident, donated)

    def _upload(self, weights: Sequence[np.ndarray], put: Callable[[torch.Tensor], Any]) -> list[Any]:
        with jax.enable_x64(True):
            for weight in weights:
                if id(weight) not in self._resident:
                    self._resident[id(weight)] = weight, put(to_tensor(weight))
        return [self._resident[id(weight)][1] for weight in weights]
