"""Passes by name, and pipelines as lists of them."""

import functools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from torchlower.collector import collect_if_grown
from torchlower.dump import dump
from torchlower.errors import LoweringError, UnsupportedError
from torchlower.ir import Graph, Node, Value
from torchlower.ir.verifier import verify
from torchlower.passes.rewrite import Replacement, Rule, rewrite


@dataclass(frozen=True)
class Pass:
    """A function from a graph to a graph, with the name that dumps and errors show."""

    name: str
    run: Callable[[Graph], Graph]

    def __call__(self, graph: Graph) -> Graph:
        return self.run(graph)

    @staticmethod
    def of(function: Callable[..., Graph], **keywords: Any) -> "Pass":
        return Pass(name_of(function), functools.partial(function, **keywords))

    @staticmethod
    def of_rules(name: str, *rules: Rule, stage: str = "passes") -> "Pass":
        """Gives each node to the first rule that takes it."""

        def rule(node: Node, operands: list[Value]) -> Replacement:
            for each in rules:
                if (result := each(node, operands)) is not None:
                    return result
            return None

        return Pass(name, functools.partial(rewrite, rule=rule, stage=stage))


Pipeline: TypeAlias = list[Callable[[Graph], Graph]]  # a plain function is a pass of its own name


def name_of(step: Any) -> str:
    return step.name if isinstance(step, Pass) else getattr(step, "__name__", type(step).__name__).lstrip("_")


def run_pipeline(pipeline: Iterable[Callable[[Graph], Graph]], graph: Graph) -> Graph:
    verifies = os.environ.get("TORCHLOWER_VERIFY", "0") not in ("", "0")
    for step in pipeline:
        graph = step(graph)
        if not isinstance(graph, Graph):
            raise LoweringError(f"the pass '{name_of(step)}' must give a graph, but gave {graph!r}", "passes")
        collect_if_grown()
        dump(name_of(step), "ir", graph.__str__)
        if verifies:
            _verify_after(name_of(step), graph)
    return graph


def _verify_after(name: str, graph: Graph) -> None:
    try:
        verify(graph)
    except (LoweringError, UnsupportedError) as error:
        failure = LoweringError(getattr(error, "problems", str(error)), "verify")
        failure.description = f"after the pass '{name}'"
        raise failure from error
