"""The text of each primitive that has no region in the IR."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from torchlower.ir import DType, Node, TensorType, Value, sizes
from torchlower.ir.primitives import COMPARISONS, ELEMENTWISE, identity_of
from torchlower.targets.stablehlo.sizes import SizeWriter
from torchlower.targets.writer import SSA, declared, listed, tensor_type, types_of

_NAMES = {
    "exp": "exponential",
    "expm1": "exponential_minus_one",
    "log1p": "log_plus_one",
    "sin": "sine",
    "cos": "cosine",
    "round": "round_nearest_even",
    "neg": "negate",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "rem": "remainder",
    "pow": "power",
    "max": "maximum",
    "min": "minimum",
    "bitcast": "bitcast_convert",
}
Operands = list[SSA]


def _scalar_type(dtype: DType) -> str:
    return tensor_type(TensorType((), dtype))


def _array(values: Sequence[int]) -> str:
    return f"array<i64: {listed(values)}>" if values else "array<i64>"


def _pairs(pairs: Sequence[Sequence[int]]) -> str:
    return f"[{listed(f'[{low}, {high}]' for low, high in pairs)}]"


def _is_static(node: Node) -> bool:
    return all(value.type.is_static for value in (*node.operands, *node.results))


class OperationWriter(SizeWriter):
    """Each `_write_<primitive>` takes the node, its operands and its result's type."""

    def __init__(self, full_precision: Collection[str]) -> None:
        super().__init__()
        self._full_precision = full_precision
        self.exact_divisions: set[Node] = set()

    def translate(self, node: Node, operands: Operands) -> SSA | Sequence[SSA]:
        type = tensor_type(node.results[0].type) if node.results else ""
        if node.op in COMPARISONS:
            return self.compare(node.op, operands[0], operands[1], type)
        if node.op == "shift_right":
            return self.apply(f"shift_right_{'logical' if node.result.dtype.is_unsigned else 'arithmetic'}", *operands)
        if node in self.exact_divisions:
            return self.apply("divide", operands[0], self.apply("optimization_barrier", operands[1]))
        if node.op in ELEMENTWISE:
            return self.apply(_NAMES.get(node.op, node.op), *operands)
        if node.op in ("select", "convert", "bitcast", "real", "imag", "complex"):
            return self.call(type, _NAMES.get(node.op, node.op), operands)
        return getattr(self, f"_write_{node.op}")(node, operands, type)

    def _constant(self, array: np.ndarray, type: str) -> SSA:
        return self.assign(type, "stablehlo.constant ", array, f" : {type}")

    def _identity(self, combiner: str, dtype: DType) -> SSA:
        return self._constant(np.asarray(identity_of(combiner, dtype)).astype(dtype.numpy), _scalar_type(dtype))

    def _write_constant(self, node: Node, _: Operands, type: str) -> SSA:
        return self._constant(node["value"], type)

    def _write_size_value(self, node: Node, _: Operands, type: str) -> SSA:
        return self.size(node["size"])

    def _write_assert(self, *_: Any) -> list[SSA]:
        return []  # StableHLO cannot fail on data; `passes.checks` gives our own runtime a way to

    def _write_iota(self, node: Node, _: Operands, type: str) -> SSA:
        if _is_static(node):
            return self.assign(type, f"stablehlo.iota dim = 0 : {type}")
        return self.call(type, "dynamic_iota", [self.shape([node["size"]])], ", dim = 0")

    def _reshape(self, x: SSA, before: TensorType, after: TensorType) -> SSA:
        if after.is_static and (before.is_static or after.rank == 0):
            return self.call(tensor_type(after), "reshape", [x])
        return self.call(tensor_type(after), "dynamic_reshape", [x, self.shape(after.shape)])

    def _write_reshape(self, node: Node, operands: Operands, _: str) -> SSA:
        return self._reshape(operands[0], node.operands[0].type, node.result.type)

    def _write_transpose(self, node: Node, operands: Operands, type: str) -> SSA:
        return self.call(type, "transpose", operands, f", dims = {list(node['permutation'])}")

    def _write_broadcast(self, node: Node, operands: Operands, type: str) -> SSA:
        axes = f", dims = {list(node['axes'])}"
        if _is_static(node):
            return self.call(type, "broadcast_in_dim", operands, axes)
        return self.call(type, "dynamic_broadcast_in_dim", [*operands, self.shape(node["shape"])], axes)

    def _write_slice(self, node: Node, operands: Operands, type: str) -> SSA:
        starts, steps = node["starts"], node["steps"]
        spans = [
            (n - 1) * step + 1 if step == 1 else sizes.maximum((n - 1) * step + 1, 0)
            for n, step in zip(node["shape"], steps, strict=True)
        ]
        limits = [start + span for start, span in zip(starts, spans, strict=True)]
        if _is_static(node) and sizes.is_static(*starts):
            ranges = (
                f"{a}:{b}" + (f":{step}" if step != 1 else "") for a, b, step in zip(starts, limits, steps, strict=True)
            )
            return self.call(type, "slice", operands, f" [{listed(ranges)}]")
        return self.call(type, "real_dynamic_slice", [*operands, *map(self.shape, (starts, limits, steps))])

    def _write_dynamic_slice(self, node: Node, operands: Operands, type: str) -> SSA:
        if node.result.type.is_static:
            return self.call(type, "dynamic_slice", operands, f", sizes = {list(node['shape'])}")
        x, *wanted = operands
        room = [size - n for size, n in zip(node.operands[0].shape, node["shape"], strict=True)]
        clamped = [
            self.apply("minimum", self.apply("maximum", start, self.size(0)), self.size(last))
            for start, last in zip(wanted, room, strict=True)
        ]
        starts = self.vector(clamped)
        limits = self.apply("add", starts, self.shape(node["shape"]))
        return self.call(type, "real_dynamic_slice", [x, starts, limits, self.shape([1] * len(room))])

    def _write_dynamic_update(self, node: Node, operands: Operands, type: str) -> SSA:
        return self.call(type, "dynamic_update_slice", operands)

    def _write_concatenate(self, node: Node, operands: Operands, type: str) -> SSA:
        return self.call(type, "concatenate", operands, f", dim = {node['axis']}")

    def _write_pad(self, node: Node, operands: Operands, type: str) -> SSA:
        low, high, interior = (list(node[name]) for name in ("low", "high", "interior"))
        if sizes.is_static(*low, *high):
            return self.call(type, "pad", operands, f", low = {low}, high = {high}, interior = {interior}")
        return self.call(type, "dynamic_pad", [*operands, *map(self.shape, (low, high, interior))])

    def _write_reverse(self, node: Node, operands: Operands, type: str) -> SSA:
        return self.assign(type, f"stablehlo.reverse {operands[0]}, dims = {list(node['axes'])} : {type}")

    def _stacked(self, indices: Operands, like: Value) -> SSA:
        """The indices along a new last axis, which a single one may leave out."""
        if len(indices) == 1:
            return indices[0]
        columns = [self._reshape(index, like.type, TensorType((*like.shape, 1), like.dtype)) for index in indices]
        stacked = tensor_type(TensorType((*like.shape, len(indices)), like.dtype))
        return self.call(stacked, "concatenate", columns, f", dim = {like.rank}")

    def _write_gather(self, node: Node, operands: Operands, type: str) -> Sequence[SSA]:
        x, index = node.operands[:2]
        axes = list(range(len(operands) - 1))
        numbers = (
            f"dimension_numbers = #stablehlo.gather<offset_dims = {list(range(index.rank, node.result.rank))}, "
            f"collapsed_slice_dims = {axes}, start_index_map = {axes}, index_vector_dim = {index.rank}>"
        )
        inputs, window = [operands[0], self._stacked(operands[1:], index)], (1,) * len(axes) + x.shape[len(axes) :]
        if sizes.is_static(*window):
            return self.generic("stablehlo.gather", inputs, [type], f"{numbers}, slice_sizes = {_array(window)}")
        return self.generic("stablehlo.dynamic_gather", [*inputs, self.shape(window)], [type], numbers)

    def _with_region(
        self,
        op: str,
        operands: Operands,
        types: Sequence[str],
        attributes: str,
        parameters: Sequence[DType],
        body: Callable[..., SSA],
    ) -> list[SSA]:
        results = [self.fresh(type) for type in types]
        scalars = [self.fresh(_scalar_type(dtype)) for dtype in parameters]
        self.line(f'{listed(results)} = "stablehlo.{op}"({listed(operands)}) ({{')
        self.line(f"^bb0({declared(scalars)}):")
        with self.region():
            value = body(*scalars)
            self.statement(f"stablehlo.return {value} : {value.type}")
        self.statement(f"}}) {{{attributes}}} : ({types_of(operands)}) -> ({listed(types)})")
        return results

    def _combining(self, op: str, node: Node, operands: Operands, attributes: str) -> list[SSA]:
        combiner = node["combiner"]

        def body(a: SSA, b: SSA) -> SSA:
            return b if combiner == "set" else self.apply(_NAMES.get(combiner, combiner), a, b)

        return self._with_region(
            op, operands, [tensor_type(node.result.type)], attributes, [node.result.dtype] * 2, body
        )

    def _write_scatter(self, node: Node, operands: Operands, _: str) -> Sequence[SSA]:
        updates, index = node.operands[1:3]
        axes = list(range(len(operands) - 2))
        attributes = (
            "scatter_dimension_numbers = #stablehlo.scatter<"
            f"update_window_dims = {list(range(index.rank, updates.rank))}, "
            f"inserted_window_dims = {axes}, scatter_dims_to_operand_dims = {axes}, index_vector_dim = {index.rank}>, "
            f"unique_indices = {str(node['unique']).lower()}"
        )
        return self._combining(
            "scatter", node, [operands[0], self._stacked(operands[2:], index), operands[1]], attributes
        )

    def _write_reduce(self, node: Node, operands: Operands, type: str) -> SSA:
        (x,), combiner = operands, node["combiner"]
        start = self._identity(combiner, node.result.dtype)
        return self.assign(
            type,
            f"stablehlo.reduce({x} init: {start}) applies stablehlo.{_NAMES.get(combiner, combiner)} "
            f"across dimensions = {list(node['axes'])} : ({types_of([x, start])}) -> {type}",
        )

    def _windowed(
        self, node: Node, x: SSA, window: Sequence[int], padding: Sequence[Sequence[int]], rest: str = ""
    ) -> list[SSA]:
        attributes = (
            f"window_dimensions = {_array(window)}, padding = dense<{_pairs(padding)}> : tensor<{len(window)}x2xi64>"
        )
        start = self._identity(node["combiner"], node.result.dtype)
        return self._combining("reduce_window", node, [x, start], attributes + rest)

    def _write_window(self, node: Node, operands: Operands, _: str) -> Sequence[SSA]:
        rest = f", window_strides = {_array(node['strides'])}, window_dilations = {_array(node['dilations'])}"
        return self._windowed(node, operands[0], node["window"], node["padding"], rest)

    def _write_scan(self, node: Node, operands: Operands, _: str) -> Sequence[SSA]:
        window = [size if axis == node["axis"] else 1 for axis, size in enumerate(node.result.shape)]
        return self._windowed(node, operands[0], window, [(size - 1, 0) for size in window])

    def _write_sort(self, node: Node, operands: Operands, _: str) -> Sequence[SSA]:
        def comes_first(a: SSA, b: SSA, *_: SSA) -> SSA:
            low, high = (b, a) if node["descending"] else (a, b)
            less = self.compare("lt", low, high)
            if not node.operands[0].dtype.is_float:
                return less
            return self.apply(
                "or", less, self.apply("and", self.compare("ne", high, high), self.compare("eq", low, low))
            )

        dtypes = [operand.dtype for operand in node.operands for _ in range(2)]
        attributes = f"dimension = {node['axis']} : i64, is_stable = true"
        return self._with_region("sort", operands, [x.type for x in operands], attributes, dtypes, comes_first)

    def _write_dot_general(self, node: Node, operands: Operands, type: str) -> SSA:
        batch, contract = ([list(axes) for axes in node[name]] for name in ("batch", "contract"))
        batching = f", batching_dims = {batch[0]} x {batch[1]}" if batch[0] else ""
        contracting = f", contracting_dims = {contract[0]} x {contract[1]}"
        precision = ", precision = [HIGHEST, HIGHEST]" * self._is_exact(node)
        return self.call(type, "dot_general", operands, batching + contracting + precision)

    def _is_exact(self, node: Node) -> bool:
        return node.op in self._full_precision and node.operands[0].dtype is DType.F32

    def _write_conv(self, node: Node, operands: Operands, type: str) -> SSA:
        spatial = listed(range(len(node["strides"])))
        image, kernel = (
            (f"[b, {spatial}, f]", f"[{spatial}, i, o]")
            if node["channels_last"]
            else (f"[b, f, {spatial}]", f"[o, i, {spatial}]")
        )
        window = (
            f"stride = {list(node['strides'])}, pad = {_pairs(node['padding'])}, "
            f"lhs_dilate = {list(node['input_dilations'])}, rhs_dilate = {list(node['dilations'])}"
        )
        highest = "#stablehlo<precision HIGHEST>"
        precision = f", precision_config = [{highest}, {highest}]" * self._is_exact(node)
        return self.assign(
            type,
            f"stablehlo.convolution({listed(operands)}) dim_numbers = {image}x{kernel}->{image}, window = {{{window}}} "
            f"{{batch_group_count = 1 : i64, feature_group_count = {node['groups']} : i64{precision}}} "
            f": ({types_of(operands)}) -> {type}",
        )
