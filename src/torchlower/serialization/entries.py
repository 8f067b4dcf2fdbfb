"""Runs a function from a module's text alone, with no IR at hand."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchlower.driver.compiler import EngineChoice
from torchlower.engines import Executable
from torchlower.ir import DType, Graph, TensorType, sizes
from torchlower.options import Partitioning, TargetOptions
from torchlower.passes.checks import assertions_as_result
from torchlower.passes.rewrite import remove_dead_nodes
from torchlower.runtime.arguments import Symbols
from torchlower.runtime.boundary import adapt, on_own_devices, raising_failures
from torchlower.runtime.in_place import held_arguments
from torchlower.signature import Signature
from torchlower.targets import get_target, write_module
from torchlower.targets.text import Text


@dataclass(frozen=True)
class Entry:
    """The types that a function has in the text, which a target may have narrowed or padded."""

    arguments: Sequence[TensorType]
    results: Sequence[TensorType]
    checks: str = ""  # a module whose `main` takes the same arguments, and gives 0 or the number of a failure
    failures: Sequence[str] = ()

    @staticmethod
    def of_graph(legal: Graph) -> "Entry":
        return Entry([value.type for value in legal.arguments], [value.type for value in legal.results])

    @staticmethod
    def of_signature(signature: Signature) -> "Entry":
        return Entry([slot.type for slot in signature.arguments], [slot.type for slot in signature.results])

    def with_checks(self, graph: Graph, signature: Signature) -> "Entry":
        """StableHLO cannot fail on data, so the program's assertions travel beside it, as a function of their own."""
        checked, failures = assertions_as_result(graph)
        if not failures:
            return self
        target, options = get_target("stablehlo"), TargetOptions(assertions=False)
        legal = target.legalize(remove_dead_nodes(replace(checked, results=checked.results[:1])), options)
        text = write_module("stablehlo", {"main": legal}, options, {"main": _of_checks(signature)})
        return replace(self, checks=str(text), failures=failures)


def _of_checks(signature: Signature) -> Partitioning | None:
    partitioning = signature.partitioning()
    return partitioning and replace(partitioning, results=())


class TextSource:
    def __init__(
        self, text: Text, target: str, name: str, signature: Signature, entry: Entry, choice: EngineChoice
    ) -> None:
        self._text, self._name, self._signature, self._entry = text, name, signature, entry
        self._engine = choice.engine_for(target, signature)
        self._loading: dict[str, Any] = {}
        if choice.name == "xla":
            self._loading = {"held": held_arguments(signature), "partitioning": signature.partitioning()}
            self._loading["device"] = signature.device
        self.per_size = self._engine.static_only

    def __call__(self, symbols: Symbols) -> Executable:
        entry = self._entry
        arguments, results = (
            [TensorType([sizes.substitute(size, symbols) for size in type.shape], type.dtype) for type in types]
            for types in (entry.arguments, entry.results)
        )
        executable = self._engine.load(str(self._text), self._name, arguments, results, **self._loading)
        if entry.checks:
            loading = {**self._loading, "held": None, "partitioning": _of_checks(self._signature)}
            checks = self._engine.load(entry.checks, "main", arguments, [TensorType((), DType.I64)], **loading)
            executable = _in_turn(raising_failures(checks, entry.failures), executable)
        return on_own_devices(adapt(executable, self._signature, arguments, results), self._signature)


def _in_turn(first: Executable, second: Executable) -> Executable:
    def call(arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        first(arguments)
        return second(arguments)

    return call
