"""What all blocks of one program share: the module, the constants, and the choice of templates."""

import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass

import numpy as np

from torchlower.engines.native.algebra.buffers import Buffer, Place, Role, constant_buffer, dense
from torchlower.engines.native.codegen.language import Module
from torchlower.engines.native.kernels.attention import Attention
from torchlower.engines.native.kernels.bf16_product import Bf16Product
from torchlower.engines.native.kernels.depthwise import Depthwise, is_depthwise
from torchlower.engines.native.kernels.ordering import Scan, Sort
from torchlower.engines.native.kernels.product import Product
from torchlower.engines.native.kernels.template import Operands, Template
from torchlower.engines.native.kernels.winograd import Winograd, best_side
from torchlower.ir import DType, Node, TensorType, Trait

TEMPLATES: dict[str, type[Template]] = {
    "dot_general": Product,
    "conv": Product,
    "composite": Attention,
    "scan": Scan,
    "sort": Sort,
}
_SHALLOWEST_BF16 = 24  # a shorter sum is not worth rounding its factors


@dataclass(frozen=True)
class Liberties:
    """The ways in which results may differ from those of the direct sums."""

    exact_convolutions: Collection[Node] = ()  # none of the others applies to these
    winograd: bool = False
    bf16: bool = False  # whether the factors of an f32 product may be rounded to bf16


class Context:
    def __init__(self, module: Module, liberties: Liberties) -> None:
        self.module, self._liberties = module, liberties
        self._constants: dict[Hashable, Buffer] = {}

    def template(self, node: Node, operands: Operands) -> Template:
        if node.op == "conv" and is_depthwise(node):
            return Depthwise(node, operands)
        if node.has(Trait.CONTRACTION):
            is_free, is_constant = (
                node not in self._liberties.exact_convolutions,
                operands.constant(node.operands[1]) is not None,
            )
            if is_constant and self._multiplies_in_bf16(node, is_free):
                return Bf16Product(node, operands)
            if node.op == "conv" and is_free and self._liberties.winograd and (side := best_side(node, is_constant)):
                return Winograd(node, operands, side)
        return TEMPLATES[node.op](node, operands)

    def _multiplies_in_bf16(self, node: Node, may_round: bool) -> bool:
        x, weights = node.operands
        is_bf16 = x.dtype is DType.BF16 or (x.dtype is DType.F32 and may_round and self._liberties.bf16)
        summed = range(weights.rank - 1) if node.op == "conv" else node["contract"][1]
        is_deep = math.prod(weights.shape[axis] for axis in summed) >= _SHALLOWEST_BF16
        return is_bf16 and is_deep and node.result.dtype.compute is DType.F32 and self.module.processor.multiplies_bf16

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
