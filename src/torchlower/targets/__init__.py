"""From IR to MLIR text. Each dialect's package has `legalize` and `write`."""

import importlib
from collections.abc import Mapping
from typing import Any, Protocol, cast

from torchlower.ir import Graph
from torchlower.options import Partitioning, TargetOptions
from torchlower.targets.text import Text


class Target(Protocol):
    def legalize(self, graph: Graph, options: TargetOptions) -> Graph:
        """Rewrites a graph into the primitives and types that the dialect has.

        Arguments and results keep their order. A target that lacks a type may narrow theirs, or split a complex one
        along a last axis of 2; the callable converts at the boundary. A target that pads a result whose size depends
        on data appends one rank-0 result for each such dimension, in order.
        """

    def write(self, functions: Mapping[str, Graph], options: TargetOptions) -> Text:
        """One module with a public function for each legal graph."""


_PACKAGES = {"stablehlo": "stablehlo", "linalg-on-tensors": "linalg", "tosa": "tosa"}


def write_module(
    target: str,
    functions: Mapping[str, Graph],
    options: TargetOptions,
    partitionings: Mapping[str, Partitioning | None],
) -> Text:
    """Only StableHLO can say how a function lies on a mesh."""
    if not any(partitionings.values()):
        return get_target(target).write(functions, options)
    return cast(Text, cast(Any, get_target(target)).write(functions, options, partitionings))


def get_target(name: str) -> Target:
    return cast(Target, importlib.import_module(f"torchlower.targets.{_PACKAGES[name]}"))
