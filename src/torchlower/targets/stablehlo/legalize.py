"""Expresses the primitives that StableHLO lacks in those that it has."""

from torchlower.ir import Node, Value, ops, sizes
from torchlower.ir.composites import is_composite
from torchlower.ir.primitives import identity_of
from torchlower.options import CompileOptions
from torchlower.passes.erf import erf_from_arithmetic
from torchlower.passes.inline import inline_composites
from torchlower.passes.narrow_products import narrow_products
from torchlower.passes.pad_to_bounds import pad_to_bounds
from torchlower.passes.pipeline import Pass, Pipeline
from torchlower.passes.positions import positions_by_reductions
from torchlower.passes.quantized import lower_quantized
from torchlower.passes.rewrite import Replacement
from torchlower.passes.simplify import simplify
from torchlower.passes.split_complex import split_complex
from torchlower.targets.stablehlo.quantized import with_quantized_types


def pipeline(options: CompileOptions) -> Pipeline:
    expand = Pass.of_rules("expand_for_stablehlo", _expand, stage="stablehlo")
    quantized = with_quantized_types if options.quantized_types else lower_quantized
    if options.tuned:
        return [quantized, inline_composites, split_complex, pad_to_bounds, expand, simplify]
    inline = Pass.of(inline_composites, take_whole=lambda node: node["kept"] or is_composite(node, "from_fp4"))
    return [quantized, inline, split_complex, pad_to_bounds, expand, simplify, narrow_products]


def _expand(node: Node, operands: list[Value]) -> Replacement:
    match node.op:
        case "erf":
            return erf_from_arithmetic(operands[0])
        case "abs" if node.result.dtype.is_unsigned:
            return operands[0]
        case "gather":
            return _gather_from_non_empty(operands[0], operands[1:])
        case "scan" if not isinstance(operands[0].shape[node["axis"]], int):
            return _scan_by_doubling(operands[0], node["axis"], node["combiner"])
    return positions_by_reductions(node, operands)


def _gather_from_non_empty(x: Value, indices: list[Value]) -> Value:
    """StableHLO refuses to index an empty axis, even with no index."""
    missing = [sizes.maximum(1 - size, 0) if axis < len(indices) else 0 for axis, size in enumerate(x.shape)]
    return ops.gather(ops.pad(x, [0] * x.rank, missing), indices)


def _scan_by_doubling(x: Value, axis: int, combiner: str) -> Value:
    """A window's size is an attribute, so a scan over a dynamic axis is a loop of log(n) shifts."""
    size = x.shape[axis]

    def step(distance: Value, partial: Value) -> list[Value]:
        padded = ops.pad_axis(partial, axis, size, 0, identity_of(combiner, x.dtype))
        shifted = ops.dynamic_slice(padded, ops.replaced([0] * x.rank, axis, size - distance), x.shape)
        return [distance * 2, ops.combine(combiner, shifted, partial)]

    return ops.while_loop(lambda distance, _: distance < size, step, [ops.constant(1), x])[1]
