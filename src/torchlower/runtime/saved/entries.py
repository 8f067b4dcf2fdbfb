"""Runs a function from a module's text alone, with no IR at hand."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchlower.engines import Executable, get_engine
from torchlower.errors import LoweringError
from torchlower.ir import DType, Graph, TensorType, sizes
from torchlower.options import TargetOptions
from torchlower.passes.checks import assertions_as_result
from torchlower.passes.rewrite import remove_dead_nodes
from torchlower.runtime.arguments import Symbols
from torchlower.runtime.boundary import adapt, raising_failures
from torchlower.runtime.compiler import EngineChoice
from torchlower.runtime.in_place import held_arguments
from torchlower.signature import Signature
from torchlower.targets import get_target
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

    def with_checks(self, graph: Graph) -> "Entry":
        """StableHLO cannot fail on data, so the program's assertions travel beside it, as a function of their own."""
        checked, failures = assertions_as_result(graph)
        if not failures:
            return self
        target, options = get_target("stablehlo"), TargetOptions(assertions=False)
        legal = target.legalize(remove_dead_nodes(replace(checked, results=checked.results[:1])), options)
        return replace(self, checks=str(target.write({"main": legal}, options)), failures=failures)


class TextSource:
    def __init__(
        self, text: Text, target: str, name: str, signature: Signature, entry: Entry, choice: EngineChoice
    ) -> None:
        self._text, self._name, self._signature, self._entry = text, name, signature, entry
        self._engine = get_engine(choice.name, choice.options)
        if target not in self._engine.targets:
            reads = ", ".join(self._engine.targets)
            raise LoweringError(f"the engine '{choice.name}' reads {reads}, but the module is {target}", "engine")
        self._in_place: dict[str, Any] = {"held": held_arguments(signature)} if choice.name == "xla" else {}
        self.per_size = self._engine.static_only

    def __call__(self, symbols: Symbols) -> Executable:
        entry = self._entry
        arguments, results = (
            [TensorType([sizes.substitute(size, symbols) for size in type.shape], type.dtype) for type in types]
            for types in (entry.arguments, entry.results)
        )
        executable = self._engine.load(str(self._text), self._name, arguments, results, **self._in_place)
        if entry.checks:
            checks = self._engine.load(entry.checks, "main", arguments, [TensorType((), DType.I64)])
            executable = _in_turn(raising_failures(checks, entry.failures), executable)
        return adapt(executable, self._signature, arguments, results)


def _in_turn(first: Executable, second: Executable) -> Executable:
    def call(arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        first(arguments)
        return second(arguments)

    return call
