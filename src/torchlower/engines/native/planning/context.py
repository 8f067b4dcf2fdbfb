"""What all blocks of one program share: the module, the constants, and the choice of templates."""

from collections.abc import Callable, Collection, Hashable

import numpy as np

from torchlower.engines.native.algebra.buffers import Buffer, Place, Role, constant_buffer, dense
from torchlower.engines.native.codegen.language import Module
from torchlower.engines.native.kernels.attention import Attention
from torchlower.engines.native.kernels.depthwise import Depthwise, is_depthwise
from torchlower.engines.native.kernels.ordering import Scan, Sort
from torchlower.engines.native.kernels.product import Convolution, Dot
from torchlower.engines.native.kernels.template import Operands, Template
from torchlower.engines.native.kernels.winograd import Winograd, best_side
from torchlower.ir import DType, Node, TensorType

TEMPLATES: dict[str, type[Template]] = {
    "dot_general": Dot,
    "conv": Convolution,
    "composite": Attention,
    "scan": Scan,
    "sort": Sort,
}


class Context:
    def __init__(self, module: Module, inexact_convolutions: Collection[Node]) -> None:
        self.module = module
        self._inexact = inexact_convolutions
        self._constants: dict[Hashable, Buffer] = {}

    def template(self, node: Node, operands: Operands) -> Template:
        if node.op == "conv" and is_depthwise(node):
            return Depthwise(node, operands)
        if node in self._inexact and operands.constant(node.operands[1]) is not None and (side := best_side(node)):
            return Winograd(node, operands, side)
        return TEMPLATES[node.op](node, operands)

    def _shared(self, key: Hashable, make: Callable[[], Buffer]) -> Buffer:
        if key not in self._constants:
            self._constants[key] = make()
        return self._constants[key]

    def packed(self, array: np.ndarray, form: Hashable, make: Callable[[], Buffer]) -> Buffer:
        return self._shared((array.ctypes.data, array.shape, array.strides, array.dtype, form), make)

    def zeros(self, dtype: DType, count: int) -> Buffer:
        return self._shared((dtype, count), lambda: constant_buffer(dtype, count))

    def place_of(self, array: np.ndarray, dtype: DType | None = None, order: tuple[int, ...] | None = None) -> Place:
        dtype, order = dtype or DType.of(array), order or tuple(range(array.ndim))
        ordered = array.transpose(order)

        def fill(elements: np.ndarray) -> None:
            elements.reshape(ordered.shape)[...] = ordered

        buffer = self.packed(ordered, dtype, lambda: constant_buffer(dtype, array.size, fill))
        return Place(buffer, dense(TensorType(array.shape, dtype), order, Role.CONSTANT).offset)
