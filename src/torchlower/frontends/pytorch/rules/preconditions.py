"""What eager checks of an operator's data: indices, labels and integer divisors.

The rules themselves clamp, as the text of `lower` does. With `check_indices`, these run before them. Each takes the
operator's arguments by name.
"""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from torchlower.frontends.pytorch.rules.registry import aten, functional_overloads, result_dtype, result_shape
from torchlower.ir import DType, Size, Value, ops, sizes
from torchlower.ir.builder import current

Arguments = Mapping[str, Any]
Precondition = Callable[[Arguments], None]

PRECONDITIONS: dict[Any, Precondition] = {}


def precondition(*operators: Any) -> Callable[[Precondition], Precondition]:
    def register(function: Precondition) -> Precondition:
        PRECONDITIONS.update(dict.fromkeys(functional_overloads(operators), function))
        return function

    return register


def _require_all(holds: Value, complaint: str) -> None:
    location = current().location
    ops.check(ops.reduce(holds, "and"), f"{location.operator}: {complaint} {location}".strip())


def _is_within(index: Value, low: Size, end: Size) -> Value:
    index = ops.convert(index, DType.I64)
    return (index >= low) & (index < end)


def _require_index(index: Value, size: Size, *, wraps: bool = False) -> None:
    _require_all(_is_within(index, -size if wraps else 0, size), f"an index is out of range for a size of {size}")


def _axis_size(given: Arguments) -> Size:
    return given["self"].shape[given["dim"]] if given["self"].rank else 1


@precondition(aten.index.Tensor, aten.index_put, aten._index_put_impl)
def _advanced_indices(given: Arguments) -> None:
    """Eager looks at no index if it has no element to move."""
    x, axis, by_axis = given["self"], 0, {}
    for index in given["indices"]:
        is_mask = index is not None and index.dtype in (DType.BOOL, DType.U8)
        if index is not None and not is_mask:
            by_axis[axis] = index
        axis += index.rank if is_mask else 1
    others = [size for axis, size in enumerate(x.shape) if axis not in by_axis]
    if 0 not in [*others, *(size for index in by_axis.values() for size in index.shape)]:
        for axis, index in by_axis.items():
            _require_index(index, x.shape[axis], wraps=True)


@precondition(
    aten.index_select,
    aten.gather,
    aten.scatter,
    aten.scatter_add,
    aten.scatter_reduce,
    aten.index_add,
    aten.index_reduce,
    aten.index_copy,
)
def _index_along_axis(given: Arguments) -> None:
    _require_index(given["index"], _axis_size(given))


@precondition(aten.index_fill)
def _wrapping_index_along_axis(given: Arguments) -> None:
    _require_index(given["index"], _axis_size(given), wraps=True)


@precondition(aten.take, aten.put)
def _flat_index(given: Arguments) -> None:
    _require_index(given["index"], given["self"].numel, wraps=True)


@precondition(aten.embedding, aten._embedding_bag, aten._embedding_bag_forward_only)
def _embedding_ids(given: Arguments) -> None:
    rows = given["weight"].shape[0]
    _require_all(_is_within(given["indices"], 0, rows), f"an id is out of range for an embedding of {rows} rows")


@precondition(aten.embedding_renorm)
def _renormalized_ids(given: Arguments) -> None:
    _require_index(given["indices"], given["self"].shape[0], wraps=True)


@precondition(aten.max_unpool2d, aten.max_unpool3d)
def _unpooled_positions(given: Arguments) -> None:
    _require_index(given["indices"], sizes.normalize(math.prod(given["output_size"])))


@precondition(aten.masked_scatter)
def _enough_source(given: Arguments) -> None:
    chosen = ops.reduce_sum(ops.convert(ops.broadcast_to(given["mask"], result_shape()), DType.I64))
    _require_all(chosen <= given["source"].numel, "the source has fewer elements than the mask picks")


def _require_labels(labels: Value, classes: Size, *, lowest: int = 0, ignored: Any = None) -> None:
    is_valid = _is_within(labels, lowest, classes)
    is_valid = is_valid if ignored is None else is_valid | ops.eq(ops.convert(labels, DType.I64), ignored)
    _require_all(is_valid, f"a label is out of range for {classes} classes")


def _classes(scores: Value) -> Size:
    return scores.shape[1] if scores.rank > 1 else scores.numel


@precondition(aten.nll_loss_forward, aten.nll_loss2d_forward, aten.multi_margin_loss)
def _labels(given: Arguments) -> None:
    _require_labels(given["target"], _classes(given["self"]), ignored=given.get("ignore_index"))


@precondition(aten.multilabel_margin_loss, aten.multilabel_margin_loss_forward)
def _lists_of_labels(given: Arguments) -> None:
    _require_labels(given["target"], _classes(given["self"]), lowest=-1)


@precondition(aten.one_hot)
def _one_hot_labels(given: Arguments) -> None:
    _require_labels(given["self"], result_shape()[-1])


@precondition(aten.div, aten.floor_divide, aten.remainder, aten.fmod)
def _integer_divisor(given: Arguments) -> None:
    if result_dtype().is_integer and 0 not in result_shape():
        _require_all(ops.ne(ops.convert(given["other"], result_dtype()), 0), "an integer is divided by zero")


def check_number_divisor(target: Any, operands: list[Value]) -> None:
    """For Python's own operators, on numbers that were read from tensors."""
    if target in (operator.floordiv, operator.mod, operator.truediv):
        _require_all(ops.ne(operands[1], 0), "a number is divided by zero")
