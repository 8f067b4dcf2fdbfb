"""What all blocks of one program share: the module, the constants, and the choice of templates."""

import functools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from torchlower.engines.native.algebra.buffers import Buffer, Place, Role, constant_buffer, dense
from torchlower.engines.native.algebra.expressions import Expr
from torchlower.engines.native.algebra.formulas import sizes_of
from torchlower.engines.native.algebra.index import Index, Var, product
from torchlower.engines.native.codegen.language import Module
from torchlower.engines.native.kernels.attention import Attention, is_attention
from torchlower.engines.native.kernels.attention_gradient import AttentionGradient, is_attention_gradient
from torchlower.engines.native.kernels.contractions import BYTES, unwidened
from torchlower.engines.native.kernels.depthwise import Depthwise, is_depthwise
from torchlower.engines.native.kernels.kernel_gradient import (
    DepthwiseGradient,
    KernelGradient,
    is_depthwise_gradient,
    is_kernel_gradient,
)
from torchlower.engines.native.kernels.loops import write_loops
from torchlower.engines.native.kernels.matrix_unit import MatrixUnitProduct
from torchlower.engines.native.kernels.ordering import Scan, Sort
from torchlower.engines.native.kernels.outer_product import OuterDot
from torchlower.engines.native.kernels.product import Product
from torchlower.engines.native.kernels.quantized import QuantizedProduct, QuantizedRows, RoundRows
from torchlower.engines.native.kernels.repeats import Repeats
from torchlower.engines.native.kernels.template import Epilogue, Operands, Outline, Template
from torchlower.engines.native.kernels.winograd import Winograd, best_side
from torchlower.engines.native.kernels.winograd_gradient import WinogradGradient, pays_for_gradient
from torchlower.engines.native.steps import Launch
from torchlower.ir import DType, Node, TensorType, Trait, Value
from torchlower.ir.primitives import free_axes

_SHALLOWEST_BF16 = 24  # a shorter sum is not worth rounding its factors
_FEWEST_OUTER_ROWS = 12

# The engine's own operations, which its passes put in as custom calls.
ROUND_ROWS, QUANTIZED_PRODUCT, QUANTIZED_ROWS, GROUPED_PRODUCT = _OWN_CALLS = [
    f"torchlower.native.{name}" for name in ("round_rows", "quantized_product", "quantized_rows", "grouped_product")
]


def has_template(node: Node) -> bool:
    if node.op == "custom_call":
        return node["name"] in _OWN_CALLS
    if node.op == "composite":
        return is_attention(node) or is_attention_gradient(node) or is_kernel_gradient(node)
    return node.op in ("dot_general", "conv", "scan", "sort")


@dataclass(frozen=True)
class Liberties:
    """The ways in which a program may differ from the direct sums, done one after another."""

    exact_convolutions: Collection[Node] = ()  # none of the others applies to these
    winograd: bool = False
    bf16: bool = False  # whether the factors of an f32 product may be rounded to bf16
    tears_state: bool = False  # whether a call that fails may have written some of its state


def _is_summed_across_rows(node: Node, operands: Operands) -> bool:
    x, rows = node.operands[0], free_axes(node.operands[0].rank, node["batch"][0], node["contract"][0])
    is_tall = product(x.shape[axis] for axis in rows).estimate >= _FEWEST_OUTER_ROWS
    return is_tall and node.result.dtype.is_float and operands.innermost(x) in rows and operands.constant(x) is None


class Context:
    def __init__(self, module: Module, liberties: Liberties) -> None:
        self.module, self.liberties = module, liberties
        self._constants: dict[Hashable, Buffer] = {}
        self._repeats = Repeats()

    def loops(self, loops: Sequence[Var], expr: Expr, in_order: bool) -> list[Launch]:
        write = functools.partial(write_loops, self.module, loops, expr, in_order=in_order)
        return self._repeats.launches(Outline(in_order, loops, [expr]), write)

    def launches(self, template: Template, epilogues: Sequence[Epilogue | None]) -> list[Launch]:
        write = functools.partial(template.write, self.module, *epilogues)
        if (own := template.outline(self.module)) is None:
            return write()
        node, used = template.node, [x for x in epilogues if x]
        types = tuple(x.type for x in (*node.operands, *node.results))
        choices: tuple[object, ...] = type(template), own.choices, types, tuple(x is None for x in epilogues)
        variables = [*own.variables, *(axis for x in used for axis in x.axes)]
        return self._repeats.launches(Outline(choices, variables, [*own.reads, *(x.store for x in used)]), write)

    def template(self, node: Node, operands: Operands) -> Template:
        if node.op == "custom_call":
            return self._own_call(node, operands)
        if node.op == "conv" and is_depthwise(node):
            return Depthwise(node, operands)
        if node.has(Trait.CONTRACTION):
            return self._contraction(node, operands)
        if is_attention(node):
            may_round_weights = self.liberties.bf16 or operands.is_narrowed(node.results[0])
            return Attention(node, operands, may_round_weights and self._may_round(*node.operands[:3]))
        if is_kernel_gradient(node):
            return self._kernel_gradient(node, operands)
        return {"composite": AttentionGradient, "scan": Scan, "sort": Sort}[node.op](node, operands)

    def _own_call(self, node: Node, operands: Operands) -> Template:
        if node["name"] == GROUPED_PRODUCT:
            in_pairs = self._may_round(*node.operands[:2]) and node.operands[0].shape[1] % 2 == 0
            return Product(node, operands, DType.BF16 if in_pairs else None)
        kinds = {ROUND_ROWS: RoundRows, QUANTIZED_PRODUCT: QuantizedProduct, QUANTIZED_ROWS: QuantizedRows}
        return kinds[node["name"]](node, operands)

    def _packed_integers(self, node: Node, operands: Operands, depth: Index) -> DType | None:
        x, weights = map(unwidened, node.operands)
        if x.dtype not in BYTES or weights.dtype is not DType.I8 or operands.constant(weights) is None:
            return None
        if node.result.dtype is not DType.I32 or depth % 2 != 0:
            return None
        return x.dtype if x.dtype is self.module.processor.byte_factor and depth % 4 == 0 else DType.I16

    def _contraction(self, node: Node, operands: Operands) -> Template:
        x, weights = node.operands
        is_free, is_constant = node not in self.liberties.exact_convolutions, operands.constant(weights) is not None
        summed = range(weights.rank - 1) if node.op == "conv" else node["contract"][1]
        lengths = [sizes_of(weights)[axis] for axis in summed]
        depth = lengths[-1] if node.op == "conv" else product(lengths)
        if packed := self._packed_integers(node, operands, depth):
            return Product(node, operands, packed)
        in_bf16 = self._may_round(x, weights) and (is_free or x.dtype is DType.BF16)
        in_bf16 &= product(lengths).estimate >= _SHALLOWEST_BF16 and node.result.dtype.compute is DType.F32
        if node.op == "dot_general" and not is_constant and _is_summed_across_rows(node, operands):
            return OuterDot(node, operands, in_bf16)
        if in_bf16 and is_constant and self.module.processor.has_matrix_unit:
            return MatrixUnitProduct(node, operands)
        in_pairs = in_bf16 and depth % 2 == 0
        may_transform = node.op == "conv" and is_free and self.liberties.winograd
        if may_transform and (side := best_side(node, is_constant, speed_of_direct=1 + in_pairs)):
            return Winograd(node, operands, side)
        return Product(node, operands, DType.BF16 if in_pairs else None)

    def _kernel_gradient(self, node: Node, operands: Operands) -> Template:
        if is_depthwise_gradient(node):
            return DepthwiseGradient(node, operands)
        is_free = node not in self.liberties.exact_convolutions
        in_pairs = self._may_round(*node.operands) and (is_free or node.operands[0].dtype is DType.BF16)
        if is_free and self.liberties.winograd and not in_pairs and pays_for_gradient(node):
            return WinogradGradient(node, operands)
        return KernelGradient(node, operands, in_pairs)

    def _may_round(self, *factors: Value) -> bool:
        """Whether the processor multiplies bf16, and the factors are that already or are allowed to become it."""

        def is_bf16(x: Value) -> bool:
            source = x.node.operands[0] if x.node and (x.node.op == "convert" or x.node.has(Trait.VIEW)) else None
            return x.dtype is DType.BF16 or (x.dtype is DType.F32 and source is not None and is_bf16(source))

        is_allowed = self.liberties.bf16 and all(x.dtype is DType.F32 for x in factors)
        return self.module.processor.multiplies_bf16 and (is_allowed or all(map(is_bf16, factors)))

    def packed(self, array: np.ndarray, form: Hashable, buffer: Buffer) -> Buffer:
        return self._constants.setdefault((array.ctypes.data, array.shape, array.strides, array.dtype, form), buffer)

    def zeros(self, dtype: DType, count: int) -> Buffer:
        return self._constants.setdefault((dtype, count), constant_buffer(dtype, count))

    def place_of(self, array: np.ndarray, dtype: DType | None = None, order: tuple[int, ...] | None = None) -> Place:
        dtype, order = dtype or DType.of(array), order or tuple(range(array.ndim))
        ordered = array.transpose(order)

        def fill(elements: np.ndarray) -> None:
            elements.reshape(ordered.shape)[...] = ordered

        buffer = self.packed(ordered, dtype, constant_buffer(dtype, array.size, fill))
        return Place(buffer, dense(TensorType(array.shape, dtype), order, Role.CONSTANT).offset)
