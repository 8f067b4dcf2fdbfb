"""Bounds on the elements of integer values. They show where no overflow or stray index is possible."""

import itertools
import math

from torchlower.ir import Graph, Node, Trait, Value, ops, sizes
from torchlower.targets.tosa.operators import INT32_MAX, INT32_MIN, is_operator

Range = tuple[int, int]


def fits_i32(bounds: Range) -> bool:
    return bounds[0] >= INT32_MIN and bounds[1] <= INT32_MAX


class Ranges:
    """Takes every i64 that is not a constant to fit in i32, which narrowing goes on to check."""

    def __init__(self, graph: Graph) -> None:
        self._exact: dict[Value, Range] = {}
        for node in graph.walk():
            if len(node.results) == 1 and node.result.dtype.is_integer and (bounds := self._infer(node)):
                self._exact[node.result] = bounds

    def __getitem__(self, x: Value) -> Range:
        if x.dtype.is_bool:
            return 0, 1
        low, high = (INT32_MIN, INT32_MAX) if x.dtype.bits == 64 else (x.dtype.lowest, x.dtype.highest)
        bounds = self._exact.get(x)
        return (
            bounds if bounds and (x.produced_by("constant") or low <= bounds[0] <= bounds[1] <= high) else (low, high)
        )

    def never_overflows(self, x: Value) -> bool:
        """Whether the result that `x` would have with unbounded integers fits in i32."""
        return x in self._exact and fits_i32(self._exact[x])

    def within(self, x: Value, low: int, high: int) -> bool:
        return low <= self[x][0] and self[x][1] <= high

    def _infer(self, node: Node) -> Range | None:
        if node.op == "constant":
            return (int(node["value"].min()), int(node["value"].max())) if node["value"].size else None
        if node.has(Trait.POSITIONS):
            return 0, min(sizes.bounds(node.operands[0].shape[node["axis"]])[1], INT32_MAX) - 1
        if is_operator(node, "size", "iota"):
            return 0, node["attributes"]["_bound"]
        if is_operator(node, "rescale") and (bound := node["attributes"]["_bound"]):
            return -bound, bound
        if node.regions or node.op in ("custom_call", "iota", "size_value", "bitcast"):
            return None
        if node.op == "select":
            return _hull([self[x] for x in node.operands[1:]])
        if node.op == "gather":
            return self[node.operands[0]]
        if any(x.dtype.is_float for x in node.operands):
            return _clamped_range(node.operands[0]) if node.op == "convert" else None
        operands = [self[x] for x in node.operands]
        if node.has(Trait.MOVEMENT) or node.op == "convert":
            return _hull(operands)
        if node.op == "reduce":
            counts = sizes.bounds(ops.reduced_count(node.operands[0], node["axes"]))
            low, high = operands[0]
            return {"add": _arithmetic("mul", operands[0], counts), "max": (low, high), "min": (low, high)}.get(
                node["combiner"]
            )
        return _arithmetic(node.op, *operands) if len(operands) <= 2 else None


def _clamped_range(x: Value) -> Range | None:
    """Integers that bound a float which was clamped between constants, and perhaps rounded."""
    rounding = x.produced_by("round", "floor", "ceil")
    upper = (rounding.operands[0] if rounding else x).produced_by("min")
    lower = upper.operands[0].produced_by("max") if upper else None
    if upper is None or lower is None:
        return None
    low, high = ops.splat_of(lower.operands[1]), ops.splat_of(upper.operands[1])
    is_bounded = low is not None and high is not None and -math.inf < low <= high < math.inf
    return (math.floor(low), math.ceil(high)) if is_bounded else None


def _hull(bounds: list[Range]) -> Range:
    return min(low for low, _ in bounds), max(high for _, high in bounds)


def _arithmetic(op: str, a: Range, b: Range = (0, 0)) -> Range | None:
    magnitude = max(map(abs, a))
    match op:
        case "add":
            return a[0] + b[0], a[1] + b[1]
        case "sub":
            return a[0] - b[1], a[1] - b[0]
        case "neg":
            return -a[1], -a[0]
        case "abs":
            return 0, magnitude
        case "max":
            return max(a[0], b[0]), max(a[1], b[1])
        case "min":
            return min(a[0], b[0]), min(a[1], b[1])
        case "mul":
            return _hull([(x * y, x * y) for x, y in itertools.product(a, b)])
        case "shift_left" if b[0] >= 0 and b[1] < 64:
            return _hull([(x << y, x << y) for x, y in itertools.product(a, b)])
        case "shift_right" if b[0] >= 0:
            return _hull([(x >> y, x >> y) for x, y in itertools.product(a, b)])
        case "rem":
            return _hull([(0, 0), (max(a[0], -max(map(abs, b))), min(a[1], max(map(abs, b))))])
        case "div":
            return _hull([(0, 0), a]) if b[0] >= 0 else (-magnitude, magnitude)
        case "and" if a[0] >= 0 or b[0] >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case "or" | "xor" if a[0] >= 0 and b[0] >= 0:
            return 0, (1 << max(a[1], b[1]).bit_length()) - 1
    return None
