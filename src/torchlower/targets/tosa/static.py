"""TOSA 1.0 has no empty tensors, no sizes that depend on data, and no loops outside an extension."""

import json

import numpy as np

from torchlower.errors import LoweringError, Problem, UnsupportedError
from torchlower.ir import DType, Graph, Node, TensorType, Value, ops
from torchlower.ir.primitives import identity_of
from torchlower.passes.rewrite import Replacement, copy_node, inline, rewrite, rewrite_regions

UNROLL_LIMIT = 256  # trips of a loop, times those of the loops inside it
_MISSING_TYPES = (DType.F8E4M3FNUZ, DType.F8E5M2FNUZ, DType.F8E8M0)


def check_sizes_and_types(graph: Graph) -> None:
    remedy = "To fix its size, leave it out of `dynamic_shapes`"
    problems = [
        Problem(f"TOSA takes sizes only from the shapes of tensors, but argument {at} holds {size}. {remedy}")
        for at, size in graph.size_arguments.items()
    ]
    problems += [
        Problem(
            f"TOSA takes sizes only from the arguments, but the size {node['symbol']} depends on the data. "
            "To fix its size, mask with torch.where in place of selecting, or use an operator that is told the size",
            node.location,
        )
        for node in graph.walk()
        if node.op == "bind_size"
    ]
    dtypes = {x.dtype for x in graph.arguments} | {x.dtype for node in graph.walk() for x in node.results}
    problems += [Problem(f"TOSA has no type for {dtype.value}") for dtype in _MISSING_TYPES if dtype in dtypes]
    if problems:
        raise LoweringError(problems, "target")


def _trips(node: Node) -> float:
    inner = max((_trips(inner) for region in node.regions.values() for inner in region.nodes), default=1)
    known = node.op == "while" and isinstance(node["trip_count"], int)
    return inner * node["trip_count"] if known else inner


def unroll_loops(graph: Graph) -> Graph:
    def rule(node: Node, operands: list[Value]) -> Replacement:
        if node.op == "cond" and (taken := ops.splat_of(operands[0])) is not None:
            return inline(node["if_true" if taken else "if_false"], operands[1:], rule)
        if node.op != "while" or not isinstance(node["trip_count"], int) or _trips(node) > UNROLL_LIMIT:
            return None
        carried, invariant = operands[: len(node.results)], operands[len(node.results) :]
        for _ in range(node["trip_count"]):
            carried = inline(node["body"], [*carried, *invariant], rule)
        return carried

    return rewrite(graph, rule)


def wrap_custom_calls(graph: Graph) -> Graph:
    """Makes each of the user's custom calls a `tosa.custom`, so that every other one is ours."""

    def rule(node: Node, operands: list[Value]) -> Replacement:
        if node.op != "custom_call":
            return None
        attributes = {
            "domain_name": "torchlower",
            "operator_name": node["name"],
            "implementation_attrs": json.dumps(node["attributes"], default=str),
        }
        return copy_node(node, operands, name="tosa.custom", attributes=attributes)

    return rewrite(graph, rule)


def _is_empty(value: Value) -> bool:
    return 0 in value.shape


def _placeholder(value: Value) -> Value:
    return ops.constant(np.zeros(1, value.dtype.numpy))


def remove_empty_tensors(graph: Graph) -> Graph:
    """A tensor of one meaningless element stands for each empty one, in the signature too."""

    def rule(node: Node, operands: list[Value]) -> Replacement:
        if not any(map(_is_empty, (*node.operands, *node.results))):
            return None
        if node.regions:
            return copy_node(node, operands, **rewrite_regions(node, operands, rule))
        if node.op == "custom_call":
            raise UnsupportedError("TOSA has no empty tensors to pass to a custom call")
        if all(map(_is_empty, node.results)):
            return [_placeholder(result) for result in node.results]
        if node.op == "concatenate":
            parts = [new for new, old in zip(operands, node.operands, strict=True) if not _is_empty(old)]
            return ops.concatenate(parts, node["axis"])
        if node.op in ("scatter", "dynamic_update"):
            return operands[0]
        dtype = node.result.dtype
        fill = identity_of(node["combiner"], dtype) if node.op in ("reduce", "window") else 0
        return ops.full(node.result.shape, operands[1] if node.op == "pad" else fill, dtype)

    types = [TensorType((1,), x.dtype) if _is_empty(x) else x.type for x in graph.arguments]
    return rewrite(graph, rule, stage="target", argument_types=types)
