"""From a lowered function to executables on an engine."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torchlower.engines import TARGET_OF_ENGINE, Executable, get_engine
from torchlower.errors import LoweringError
from torchlower.options import TargetOptions
from torchlower.passes import tuning
from torchlower.passes.checks import assertions_as_result
from torchlower.passes.inline import inline_composites
from torchlower.passes.quantized import lower_quantized
from torchlower.passes.simplify import simplify
from torchlower.passes.specialize import specialize
from torchlower.passes.weights import hoist_weights
from torchlower.runtime.arguments import Symbols
from torchlower.runtime.boundary import adapt, raising_failures
from torchlower.runtime.in_place import fence_window_writes, held_arguments, keep_state_on_failure, windowed_updates
from torchlower.runtime.pipeline import Function
from torchlower.targets import get_target


@dataclass(frozen=True)
class EngineChoice:
    name: str = "xla"
    options: Mapping[str, Any] | None = None
    target: str | None = None  # the engine's own dialect, by default
    tune: bool = True


class Compiler:
    """Compiles one function: once, or once for each set of sizes if the engine needs static shapes."""

    def __init__(self, function: Function, choice: EngineChoice, options: TargetOptions) -> None:
        self._engine = get_engine(choice.name, choice.options)
        target = choice.target or TARGET_OF_ENGINE[choice.name]
        if target not in self._engine.targets:
            reads = ", ".join(self._engine.targets)
            raise LoweringError(f"the engine '{choice.name}' reads {reads}, but the module is {target}", "engine")
        self._target, self._signature = get_target(target), function.signature
        # StableHLO asserts only on sizes, which the callable has checked already.
        self._options = replace(options, assertions=target != "stablehlo")
        self.per_size = self._engine.static_only and target != "tosa"
        graph = function.graph if target == "tosa" else lower_quantized(function.graph)  # TOSA picks a layout first
        if choice.tune and target != "tosa":
            graph = tuning.tune(inline_composites(graph, lambda _: False), choice.name)
            if choice.name == "xla":
                given = dict(choice.options or {})
                given["options"] = {**tuning.xla_options(graph), **(given.get("options") or {})}
                self._engine = get_engine("xla", given)
        self._messages: list[str] = []
        if target == "stablehlo":
            graph, self._messages = assertions_as_result(fence_window_writes(graph, self._signature))
            graph = keep_state_on_failure(graph, self._signature) if self._messages else graph
        self._in_place = {"held": held_arguments(self._signature, bool(self._messages))} if choice.name == "xla" else {}
        if target == "linalg-on-tensors":
            self._in_place = {"held": windowed_updates(graph, self._signature)}
        self._graph, self._weights = (graph, []) if target == "tosa" else hoist_weights(graph)

    def __call__(self, symbols: Symbols) -> Executable:
        graph = simplify(specialize(self._graph, symbols)) if self.per_size and symbols else self._graph
        legal = self._target.legalize(graph, self._options)
        arguments = [argument.type for argument in legal.arguments[len(self._weights) :]]
        results = [result.type for result in legal.results]
        text = str(self._target.write({"main": legal}, self._options))
        executable = raising_failures(
            self._engine.load(text, "main", arguments, results, self._weights, **self._in_place), self._messages
        )
        return adapt(executable, self._signature, arguments, results[bool(self._messages) :])
