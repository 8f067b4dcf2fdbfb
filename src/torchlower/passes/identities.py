"""Identities that change no result. Each takes a node and builds a simpler value for it, or returns `None`."""

import math
from collections.abc import Callable

from torchlower.ir import DType, Node, Value, ops
from torchlower.ir.builder import emit
from torchlower.ir.primitives import free_axes

Identity = Callable[[Node], Value | None]
BY_PRIMITIVE: dict[str, Identity] = {}


def identity(*primitives: str) -> Callable[[Identity], Identity]:
    def register(function: Identity) -> Identity:
        BY_PRIMITIVE.update(dict.fromkeys(primitives, function))
        return function

    return register


def _scalar_behind(x: Value) -> Value | None:
    node = x.produced_by("broadcast")
    return node.operands[0] if node and node.operands[0].rank == 0 else None


def _moved_scalar(node: Node) -> Value | None:
    scalar = _scalar_behind(node.operands[0])
    return None if scalar is None else ops.broadcast_to(scalar, node.result.shape)


BY_PRIMITIVE["reverse"] = BY_PRIMITIVE["gather"] = _moved_scalar


@identity("reshape")
def _reshape(node: Node) -> Value | None:
    (x,) = node.operands
    if x.type == node.result.type:
        return x
    if inner := x.produced_by("reshape"):
        return emit("reshape", inner.operands[0], shape=node["shape"])
    return _moved_scalar(node)


@identity("transpose")
def _transpose(node: Node) -> Value | None:
    (x,) = node.operands
    permutation = node["permutation"]
    if inner := x.produced_by("transpose"):
        return ops.transpose(inner.operands[0], [inner["permutation"][axis] for axis in permutation])
    if inner := x.produced_by("broadcast"):
        axes = [permutation.index(axis) for axis in inner["axes"]]
        if axes == sorted(axes):
            return ops.broadcast_in(inner.operands[0], node.result.shape, axes)
    return None


@identity("broadcast")
def _broadcast(node: Node) -> Value | None:
    (x,) = node.operands
    shape, axes = node["shape"], node["axes"]
    if x.shape == shape:
        return x
    if inner := x.produced_by("broadcast"):
        return ops.broadcast_in(inner.operands[0], shape, [axes[axis] for axis in inner["axes"]])
    if 1 in x.shape:
        kept = [axis for axis, size in enumerate(x.shape) if size != 1]
        return ops.broadcast_in(ops.reshape(x, [x.shape[axis] for axis in kept]), shape, [axes[axis] for axis in kept])
    return None


@identity("slice")
def _slice(node: Node) -> Value | None:
    (x,) = node.operands
    if x.shape == node["shape"] and all(start == 0 for start in node["starts"]):
        return x
    if inner := x.produced_by("slice"):
        starts = [a + b * step for a, b, step in zip(inner["starts"], node["starts"], inner["steps"], strict=True)]
        steps = [a * b for a, b in zip(inner["steps"], node["steps"], strict=True)]
        return ops.strided_slice(inner.operands[0], starts, node["shape"], steps)
    return _moved_scalar(node)


@identity("dynamic_slice")
def _dynamic_slice(node: Node) -> Value | None:
    x, *positions = node.operands
    starts = [ops.splat_of(position) for position in positions]
    if None in starts or not (x.type.is_static and node.result.type.is_static):
        return None
    clamped = [min(max(start, 0), size - n) for start, size, n in zip(starts, x.shape, node["shape"], strict=True)]
    return ops.strided_slice(x, clamped, node["shape"])


@identity("add", "sub", "mul", "div", "and", "or")
def _neutral_operand(node: Node) -> Value | None:
    a, b = node.operands
    for kept, other in [(a, b)] if node.op in ("sub", "div") else [(a, b), (b, a)]:
        number = ops.splat_of(other)
        if number is not None and _is_neutral(node.op, number, a.dtype):
            return kept
    return None


def _is_neutral(op: str, number: float, dtype: DType) -> bool:
    if dtype.is_complex:
        return False
    if op in ("add", "sub"):  # -0 + 0 is 0, so only one of the two zeros is neutral
        return number == 0 and (not dtype.is_float or math.copysign(1, number) == (1 if op == "sub" else -1))
    if op == "and":
        return number is True
    return number == (0 if op == "or" else 1)


@identity("select")
def _select(node: Node) -> Value | None:
    predicate, if_true, if_false = node.operands
    known = ops.splat_of(predicate)
    return if_true if known or if_true is if_false else None if known is None else if_false


@identity("convert")
def _convert(node: Node) -> Value | None:
    (x,) = node.operands
    if x.dtype is node["dtype"]:
        return x
    if inner := x.produced_by("convert"):
        source = inner.operands[0]
        widened = source.dtype.category == x.dtype.category and source.dtype.bits < x.dtype.bits
        if widened and source.dtype is node["dtype"]:
            return source
    return None


@identity("real", "imag")
def _part(node: Node) -> Value | None:
    inner = node.operands[0].produced_by("complex")
    return inner.operands[node.op == "imag"] if inner else None


@identity("dot_general")
def _absorb_transpose(node: Node) -> Value | None:
    """A contraction reads its operands along any axes, as long as the free ones keep their order."""
    for side, operand in enumerate(node.operands):
        if inner := operand.produced_by("transpose"):
            permutation = inner["permutation"]
            batch, contract = node["batch"], node["contract"]
            free = [permutation[axis] for axis in free_axes(operand.rank, batch[side], contract[side])]
            if free == sorted(free):
                batch, contract = (
                    ops.replaced(pairs, side, tuple(permutation[axis] for axis in pairs[side]))
                    for pairs in (batch, contract)
                )
                operands = ops.replaced(node.operands, side, inner.operands[0])
                return emit("dot_general", *operands, batch=batch, contract=contract, dtype=node["dtype"])
    return None


def compute_before_broadcast(node: Node) -> Value | None:
    """A pointwise operation on operands that are all broadcast alike is done once, before the broadcast."""
    sources = [operand.produced_by("broadcast") for operand in node.operands]
    broadcasts = [source for source in sources if source]
    if len(broadcasts) < len(sources):
        return None
    widest = max(broadcasts, key=lambda source: len(source["axes"]))
    shape = widest.operands[0].shape
    if any(
        source["axes"] and (source["axes"], source.operands[0].shape) != (widest["axes"], shape)
        for source in broadcasts
    ):
        return None
    small = emit(node.op, *(ops.broadcast_to(source.operands[0], shape) for source in broadcasts), **node.attrs)
    return ops.broadcast_in(small, node.result.shape, widest["axes"])
