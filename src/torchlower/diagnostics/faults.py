"""Finds the first operator that diverges from eager, and the stage that makes it."""

import bisect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import fx

from torchlower.diagnostics.differences import Difference, compare
from torchlower.driver.module import TORCH_DIALECT
from torchlower.driver.request import Request
from torchlower.engines import Executable, get_engine
from torchlower.errors import Location, LoweringError, MissingExtraError, UnsupportedError
from torchlower.frontends.pytorch.capture.locations import locate
from torchlower.frontends.pytorch.capture.program import Program
from torchlower.frontends.pytorch.capture.slices import Slice, ancestry, calls, extract, is_tensor, neighbourhoods
from torchlower.frontends.pytorch.rules.lowering import describe_types
from torchlower.ir import Graph
from torchlower.ir.interpreter import interpret
from torchlower.passes.simplify import simplify
from torchlower.passes.specialize import specialize
from torchlower.runtime.arguments import as_tensor, bind_sizes
from torchlower.runtime.boundary import adapt
from torchlower.targets import get_target
from torchlower.tensors import to_array, to_tensor

Fault = Literal["capture", "rule", "target", "tuning", "engine", "target or engine", "rounding", "unknown"]

_VMVX = {"flags": ["--iree-hal-local-target-device-backends=vmvx"]}
# For each engine: another way to run the same text, and what to call it.
_SECOND_OPINIONS: dict[str, tuple[str, Any, str]] = {
    "xla": ("iree", None, "IREE"),
    "tosa": ("iree", None, "IREE"),
    "iree": ("iree", _VMVX, "IREE's reference back end, VMVX,"),
}


@dataclass(frozen=True)
class Finding:
    fault: Fault
    evidence: str
    location: Location | None = None
    types: str = ""
    difference: Difference | None = None


class Investigation:
    """Runs parts of a program on the values that eager gave them, at each stage between the graph and the engine."""

    def __init__(self, program: Program, values: Mapping[fx.Node, Any], request: Request, tolerance: float) -> None:
        self._program, self._values, self._request, self._tolerance = program, values, request, tolerance

    def explain(self, wrong: Sequence[fx.Node]) -> Finding:
        """`wrong` are results of the program."""
        cone = ancestry(wrong)
        nodes = [node for node in calls(self._program.graph) if node in cone and is_tensor(node)]
        found = self._first_divergence(nodes) if nodes else None
        if found is None:
            return Finding("unknown", "Every operator agrees with eager when the graph is run a part at a time.")
        node, difference, whole = found
        parts = (extract(self._program, around, [node]) for around in neighbourhoods([node]))
        alone = next(parts)
        if self._differs(alone, self._compiled):
            fault, evidence = self._blame(alone)
        elif self._differs(whole, self._interpreted):
            fault = "rounding"
            evidence = (
                "Given eager's own operands it agrees, and the interpreter diverges here as the engine does: "
                "the program magnifies differences that are within the tolerance before this operator."
            )
        else:
            fault, evidence = self._blame(next((p for p in parts if self._differs(p, self._compiled)), whole))
            evidence += " Alone it agrees, so the cause is a fusion with the operators before it, or their rounding."
        call = node.args[0] if node.target is operator.getitem else node
        return Finding(fault, evidence, locate(call), describe_types(call), difference)

    def _first_divergence(self, nodes: list[fx.Node]) -> tuple[fx.Node, Difference, Slice] | None:
        everything = extract(self._program, nodes, nodes)
        if found := self._differs(everything, self._compiled):
            return *found, extract(self._program, ancestry([found[0]]), [found[0]])

        # With every value a result, nothing is fused. A prefix that gives only its live values keeps the fusions.
        def prefix(last: int) -> Slice:
            before = set(nodes[: last + 1])
            return extract(self._program, before, [n for n in nodes[: last + 1] if not before.issuperset(n.users)])

        last = bisect.bisect_left(range(len(nodes)), True, key=lambda n: bool(self._differs(prefix(n), self._compiled)))
        found = self._differs(prefix(last), self._compiled) if last < len(nodes) else None
        return found and (*found, prefix(last))

    def _blame(self, part: Slice) -> tuple[Fault, str]:
        request = self._request
        if self._differs(part, self._interpreted):
            return "rule", "Its rule or decomposition is wrong: the IR diverges in the interpreter, with no target."
        if request.tuned and not self._differs(part, self._untuned):
            return "tuning", f"Without the tuning for {request.engine}, it agrees."
        if request.target not in TORCH_DIALECT and self._opinion(part, self._legalized) is False:
            return "target", f"The IR is right, but diverges in the interpreter once rewritten for {request.target}."
        other = _SECOND_OPINIONS[str(request.engine)][2]
        match None if request.target in TORCH_DIALECT else self._opinion(part, self._on_another_engine):
            case True:
                return "engine", f"The IR is right, and {other} gives eager's result from the same text."
            case False:
                return "target", f"The IR is right, but its {request.target} text diverges on {other.rstrip(',')} too."
        return "target or engine", "The IR is right, and nothing else here can run the text to tell the two apart."

    def _differs(self, part: Slice, run: Callable[[Program, list[Any]], Any]) -> tuple[fx.Node, Difference] | None:
        results = run(part.program, [self._values[node] for node in part.inputs])
        for node, result in zip(part.results, results, strict=True):
            if not (difference := compare("its result", result, self._values[node], self._tolerance)).agrees:
                return node, difference
        return None

    def _opinion(self, part: Slice, run: Callable[[Program, list[Any]], Any]) -> bool | None:
        """Whether the part agrees with eager when run that way, or `None` if it cannot be."""
        try:
            return not self._differs(part, run)
        except (LoweringError, MissingExtraError, UnsupportedError, RuntimeError):
            return None

    def _compiled(self, program: Program, inputs: list[Any]) -> list[Any]:
        return self._request.compile(program).run(inputs)

    def _untuned(self, program: Program, inputs: list[Any]) -> list[Any]:
        return replace(self._request, tuned=False).compile(program).run(inputs)

    def _interpreted(self, program: Program, inputs: list[Any]) -> list[Any]:
        function = self._request.function(program)
        return _interpreter(function.graph)(list(map(as_tensor, function.signature.arguments, inputs)))

    def _legalized(self, program: Program, inputs: list[Any]) -> list[Any]:
        return self._run_legal(program, inputs, _interpreter)

    def _on_another_engine(self, program: Program, inputs: list[Any]) -> list[Any]:
        def load(legal: Graph) -> Executable:
            text = get_target(self._request.target).write({"main": legal}, self._request.options)
            engine = get_engine(*_SECOND_OPINIONS[str(self._request.engine)][:2])
            return engine.load(str(text), "main", [x.type for x in legal.arguments], [x.type for x in legal.results])

        return self._run_legal(program, inputs, load)

    def _run_legal(self, program: Program, inputs: list[Any], load: Callable[[Graph], Executable]) -> list[Any]:
        function = self._request.function(program)
        signature, graph = function.signature, function.graph
        tensors = list(map(as_tensor, signature.arguments, inputs))
        if self._request.target == "stablehlo":  # as XLA gets it
            graph = simplify(specialize(graph, bind_sizes(signature, tensors)))
        legal = get_target(self._request.target).legalize(graph, self._request.options)
        return adapt(load(legal), signature, [x.type for x in legal.arguments], [x.type for x in legal.results])(
            tensors
        )


def _interpreter(graph: Graph) -> Executable:
    def call(arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [to_tensor(array) for array in interpret(graph, list(map(to_array, arguments)))]

    return call
