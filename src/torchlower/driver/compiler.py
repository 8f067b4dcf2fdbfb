"""From a lowered function to executables on an engine."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchlower.driver.pipeline import Function
from torchlower.engines import TARGET_OF_ENGINE, Engine, Executable, get_engine
from torchlower.engines.xla import tuning
from torchlower.errors import LoweringError
from torchlower.options import TargetOptions
from torchlower.passes.checks import assertions_as_result
from torchlower.passes.quantized import lower_quantized
from torchlower.passes.simplify import simplify
from torchlower.passes.specialize import specialize
from torchlower.passes.weights import hoist_weights
from torchlower.runtime.arguments import Symbols
from torchlower.runtime.boundary import adapt, on_own_devices, raising_failures
from torchlower.runtime.in_place import fence_window_writes, held_arguments, keep_state_on_failure, windowed_updates
from torchlower.signature import Signature
from torchlower.targets import get_target, write_module


@dataclass(frozen=True)
class EngineChoice:
    name: str = "xla"
    options: Mapping[str, Any] | None = None
    target: str | None = None  # the engine's own dialect, by default
    tune: bool = True
    winograd: bool = True

    def engine_for(self, target: str, signature: Signature) -> Engine:
        engine = get_engine(self.name, self.options)
        if target not in engine.targets:
            reads = ", ".join(engine.targets)
            raise LoweringError(f"the engine '{self.name}' reads {reads}, but the module is {target}", "engine")
        devices = {str(slot.device) for slot in (*signature.arguments, *signature.results)} - {"cpu"}
        if devices and (self.name != "xla" or signature.device.type != "cuda" or len(devices) > 1):
            takes = "the CPU or on one CUDA device" if self.name == "xla" else "the CPU"
            given = " and ".join(sorted(devices))
            raise LoweringError(f"the engine '{self.name}' takes tensors on {takes}, but got {given}", "options")
        return engine


def full_precision_products() -> frozenset[str]:
    """The products that PyTorch's settings keep out of TF32 on a GPU."""
    settings = {"dot_general": torch.backends.cuda.matmul, "conv": torch.backends.cudnn.conv}
    return frozenset(name for name, setting in settings.items() if setting.fp32_precision != "tf32")


class Compiler:
    """Compiles one function: once, or once for each set of sizes if the engine needs static shapes."""

    def __init__(self, function: Function, choice: EngineChoice, options: TargetOptions) -> None:
        target, signature = choice.target or TARGET_OF_ENGINE[choice.name], function.signature
        self._engine, self._target, self._signature = choice.engine_for(target, signature), target, signature
        on_cpu = signature.device.type == "cpu"
        exact = frozenset() if on_cpu else full_precision_products()
        # StableHLO asserts only on sizes, which the callable has checked already.
        self._options = replace(options, assertions=target != "stablehlo", full_precision=exact)
        self.per_size = self._engine.static_only and target != "tosa"
        graph = function.graph if target == "tosa" else lower_quantized(function.graph)  # TOSA picks a layout first
        tuned = tuning.Tuned(graph, {})
        if choice.tune and target != "tosa":
            tuned = tuning.tune(graph, choice.name, on_cpu=on_cpu, allow_winograd=choice.winograd)
        graph = tuned.graph
        self._messages: list[str] = []
        if target == "stablehlo":
            graph = fence_window_writes(graph, signature) if on_cpu and not signature.mesh else graph
            graph, self._messages = assertions_as_result(graph)
            graph = keep_state_on_failure(graph, signature) if self._messages else graph
        self._loading: dict[str, Any] = {}
        if choice.name == "xla":
            self._loading = {"held": held_arguments(signature, bool(self._messages)), "device": signature.device}
            self._loading["tuned"] = tuned.xla_options
        elif target == "linalg-on-tensors":
            self._loading = {"held": windowed_updates(graph, signature)}
        self._graph, self._weights = (graph, []) if target == "tosa" else hoist_weights(graph)
        if target == "linalg-on-tensors":
            overwritten = frozenset(len(self._weights) + at for at in self._loading["held"].updates)
            self._options = replace(self._options, overwritten=overwritten)
        if signature.mesh:
            self._loading["partitioning"] = signature.partitioning(len(self._weights), bool(self._messages))

    def __call__(self, symbols: Symbols) -> Executable:
        graph = simplify(specialize(self._graph, symbols)) if self.per_size and symbols else self._graph
        legal = get_target(self._target).legalize(graph, self._options)
        arguments = [argument.type for argument in legal.arguments[len(self._weights) :]]
        results = [result.type for result in legal.results]
        text = write_module(self._target, {"main": legal}, self._options, {"main": self._loading.get("partitioning")})
        executable = self._engine.load(str(text), "main", arguments, results, self._weights, **self._loading)
        executable = raising_failures(executable, self._messages)
        executable = adapt(executable, self._signature, arguments, results[bool(self._messages) :])
        return on_own_devices(executable, self._signature)
