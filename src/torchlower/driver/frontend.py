"""The stages from a PyTorch program to the IR, in order."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from torchlower.errors import LoweringError
from torchlower.frontends.pytorch.capture.decompose import Policy, composite_parts
from torchlower.frontends.pytorch.capture.export import Export, export
from torchlower.frontends.pytorch.capture.importers import import_export
from torchlower.frontends.pytorch.capture.operators import resolve
from torchlower.frontends.pytorch.capture.program import Program, State, Weights
from torchlower.frontends.pytorch.rules.lowering import lower_program
from torchlower.frontends.pytorch.rules.registry import DECOMPOSITIONS, has_rule
from torchlower.ir import Graph
from torchlower.ir.verifier import verify
from torchlower.passes.simplify import simplify
from torchlower.signature import Signature

Decompositions = Mapping[Any, Callable[..., Any]]


@dataclass(frozen=True)
class Function:
    """One lowered function, before any target has seen it."""

    graph: Graph
    signature: Signature
    tensors: Mapping[str, torch.Tensor] = field(default_factory=dict)  # its weights and state, by slot name


def by_overload(decompositions: Decompositions | None) -> dict[Any, Callable[..., Any]]:
    return {overload: function for key, function in (decompositions or {}).items() for overload in resolve([key])}


def decomposition_policy(keep: Iterable[Any] = (), decompositions: Decompositions | None = None) -> Policy:
    """Decomposes what the user asks for, and whatever else has no rule."""
    kept = resolve(keep or ())

    def is_legal(node: Node) -> bool:
        """The rule for `conv2d`, say, would hide the `convolution` that the user wants to see."""
        return has_rule(node) and (not kept or node.target in kept or kept.isdisjoint(composite_parts(node)))

    return Policy(is_legal, by_overload(decompositions), kept, expand_kept=True, fallbacks=DECOMPOSITIONS)


def capture(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    weights: Weights = "inline",
    state: State = "arguments",
    strict: bool = False,
) -> Program:
    if weights not in ("inline", "external"):
        raise LoweringError(f"weights must be 'inline' or 'external', not {weights!r}", "options")
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise LoweringError("an exported program's sizes are fixed; give dynamic_shapes to torch.export", "options")
        return import_export(Export(model), weights, state)
    args = (args,) if isinstance(args, torch.Tensor) else () if args is None else args
    if not isinstance(args, Sequence) or isinstance(args, str):
        raise LoweringError(f"args must be a tuple of example arguments, not a {type(args).__name__}", "options")
    return import_export(export(model, args, kwargs, dynamic_shapes, strict), weights, state)


def to_function(program: Program, policy: Policy | None = None) -> Function:
    policy = policy or decomposition_policy()
    graph, signature = lower_program(program.decomposed(policy), policy.keep)
    graph = simplify(graph)
    verify(graph)
    return Function(graph, signature, program.tensors)
