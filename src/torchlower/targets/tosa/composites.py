"""Composites that TOSA has an operator for. Each is taken whole only where the two mean the same."""

import math
from collections.abc import Callable

import numpy as np

from torchlower.ir import DType, Graph, Node, Value, ops
from torchlower.ir.interpreter import interpret
from torchlower.ir.primitives import window_count
from torchlower.ir.sizes import is_static, substitute, symbols_in
from torchlower.passes.rewrite import Replacement, inline, rewrite
from torchlower.passes.specialize import specialize
from torchlower.targets.tosa.operators import Verbatim, operator
from torchlower.targets.tosa.windows import pool


def _on_images(x: Value, spatial: int, shape: tuple[int, ...], function: Callable[[Value], Value]) -> Value:
    """Applies a function of NHWC tensors to one with 1 or 2 spatial axes at its end."""
    *lead, channels = x.shape[:-spatial] or (1,)
    images = ops.reshape(x, (math.prod(lead), channels, *(1, *x.shape[-spatial:])[-2:]))
    return ops.reshape(ops.transpose(function(ops.transpose(images, (0, 2, 3, 1))), (0, 3, 1, 2)), shape)


def _avg_pool(node: Node, x: Value) -> Value | None:
    """TOSA never counts padding, so padding that counts is made part of the input."""
    attributes, shape = node["attributes"], node.result.shape
    spatial = len(attributes["window"])
    if spatial > 2 or attributes["divisor"] is not None or not is_static(*x.shape[-spatial:]):
        return None
    window, strides, sizes, counts = (
        (1, *items)[-2:]
        for items in (attributes["window"], attributes["strides"], x.shape[-spatial:], shape[-spatial:])
    )
    given = ((0, 0), *map(tuple, attributes["padding"]))[-2:]
    counted = given if attributes["count_include_pad"] else ((0, 0), (0, 0))
    padding = []
    for size, span, stride, count, (low, high), (before, after) in zip(
        sizes, window, strides, counts, given, counted, strict=True
    ):
        overhang = max((count - 1) * stride + span - (low + size + high), 0)
        padding.append((low - before, high - after + overhang))
        if max(padding[-1]) >= span or window_count(size, span, stride, 1, (low, high + overhang)) != count:
            return None
    low, high = ((0, *side, 0) for side in zip(*counted, strict=True))
    return _on_images(x, spatial, shape, lambda y: pool("avg_pool2d", ops.pad(y, low, high), window, strides, padding))


def _sampling(size: int, count: int, mode: str, align_corners: bool) -> tuple[int, int, int]:
    """Output `i` samples the input at `(i * step + offset) / unit`, where "nearest" rounds half up."""
    if align_corners:
        numbers = (count - 1, size - 1, 0) if min(size, count) > 1 else (count, 1, 0)
    else:
        numbers = (2 * count, 2 * size, -count if mode == "nearest" else size - count)
    unit, step, offset = (number // math.gcd(*numbers) for number in numbers)
    return unit, step, offset


def _sampled(x: np.ndarray, axis: int, count: int, sampling: tuple[int, int, int], is_linear: bool) -> np.ndarray:
    unit, step, offset = sampling
    below, excess = np.divmod(np.arange(count) * step + offset, unit)
    share = np.expand_dims(excess / unit if is_linear else 2 * excess >= unit, tuple(range(1, -axis)))
    return x.take(below, axis, mode="clip") * (1 - share) + x.take(below + 1, axis, mode="clip") * share


def _resize(node: Node, x: Value) -> Value | None:
    """PyTorch finds its samples in floats and TOSA in fractions, so the two are compared on a probe."""
    mode, shape = node["attributes"]["mode"], node.result.shape
    spatial, is_linear = x.rank - 2, "linear" in mode
    if spatial not in (1, 2) or not (is_linear or "nearest" in mode) or not is_static(*x.shape[2:], *shape[2:]):
        return None
    sizes, counts = (1, *x.shape[2:])[-2:], (1, *shape[2:])[-2:]
    samplings = [
        _sampling(*pair, mode, bool(node["attributes"]["align_corners"])) for pair in zip(sizes, counts, strict=True)
    ]
    borders = [
        (n - 1) * step + offset - (size - 1) * unit
        for size, n, (unit, step, offset) in zip(sizes, counts, samplings, strict=True)
    ]
    for (unit, step, offset), border in zip(samplings, borders, strict=True):
        if not (
            unit <= min(2048, 256 * step)
            and step < 16 * unit
            and -unit <= offset < 16 * unit
            and -16 * unit <= border < unit
        ):
            return None
    least = {symbol: max(symbol.lower, 1) for symbol in symbols_in(*x.shape)}
    probe = np.random.default_rng(0).random([substitute(size, least) for size in x.shape], np.float32)
    ours = probe.reshape(-1, *sizes)
    for axis, count, sampling in zip((-2, -1), counts, samplings, strict=True):
        ours = _sampled(ours, axis, count, sampling, is_linear)
    if max(*sizes, *counts) >= 16384 or not np.allclose(
        ours.reshape(-1), interpret(specialize(node["body"], least), [probe])[0].reshape(-1), 0, 2e-5
    ):
        return None
    shapes = ((*samplings[0][:2], *samplings[1][:2]), (samplings[0][2], samplings[1][2]), tuple(borders))
    kind = Verbatim(f"#tosa.resize_mode<{'BILINEAR' if is_linear else 'NEAREST_NEIGHBOR'}>")

    def resize(y: Value) -> Value:
        return operator("resize", [y], (y.shape[0], *counts, y.shape[3]), y.dtype, shapes=shapes, mode=kind)

    return _on_images(x, spatial, shape, resize)


_NATIVE = {"avg_pool": _avg_pool, "resize": _resize}


def lower_composites(graph: Graph) -> Graph:
    """Inlines all other composites, except those of quantization. TOSA has no way to show a kept one."""

    def rule(node: Node, operands: list[Value]) -> Replacement:
        if node.op != "composite" or node["name"] in ("quantize", "dequantize"):
            return None
        values = (*node.operands, *node.results)
        is_plain = len(values) == 2 and all(x.dtype is DType.F32 and 0 not in x.shape for x in values)
        native = _NATIVE[node["name"]](node, *operands) if is_plain and node["name"] in _NATIVE else None
        return inline(node["body"], operands, rule) if native is None else native

    return rewrite(graph, rule, stage="target")
