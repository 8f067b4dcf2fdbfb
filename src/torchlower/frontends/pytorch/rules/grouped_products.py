"""Products of groups of rows, each with a matrix of its own, as in a mixture of experts.

Each group is padded to whole blocks of rows, and the blocks make one batched product. So no size depends on the
routing, and the work is at most about twice that of the rows themselves, however many groups there are.
"""

import torch

from torchlower.errors import UnsupportedError
from torchlower.frontends.pytorch.capture.grouped_products import GROUPED_MM
from torchlower.frontends.pytorch.rules.registry import aten, decomposition, result_dtype, result_shape, rule
from torchlower.ir import DType, Size, Value, ops, sizes

_TALLEST = 256  # rows; a taller block would gain little more from reading its matrix once
_USUAL_HEIGHT = 64  # for a number of rows that is dynamic


class _Blocks:
    """Lays the groups, which end at `ends`, out in `count` blocks of `height` rows."""

    def __init__(self, ends: Value, rows: Size, height: Size, count: Size) -> None:
        self._rows, self._height = rows, ops.convert(height, DType.I32)
        self._ends = ops.minimum(ops.convert(ends, DType.I32), ops.convert(rows, DType.I32))
        starts = ops.pad_axis(self._ends, 0, 1, -1)
        lengths = (self._ends - starts + self._height - 1) // self._height
        stops = ops.scan(lengths, "add", 0)
        self._shifts = (stops - lengths) * self._height - starts
        blocks = ops.arange(count, DType.I32)
        self.groups = _group_of(blocks, stops)  # a spare block's is one past the last
        places = (blocks * self._height)[:, None] + ops.arange(height, DType.I32)
        self._sources = places - ops.gather(self._shifts, [self.groups])[:, None]
        self._is_filled = self._sources < ops.gather(self._ends, [self.groups])[:, None]

    def fill(self, x: Value) -> Value:
        return ops.where(self._is_filled[:, :, None], ops.gather(x, [self._sources]), 0)

    def rows_of(self, blocks: Value) -> Value:
        """A row that lies after the last group is zero."""
        rows = ops.arange(self._rows, DType.I32)
        groups = _group_of(rows, self._ends)
        places = rows + ops.gather(self._shifts, [groups])
        found = ops.gather(ops.flatten(blocks, 0, 1), [places])
        return ops.where((groups < self._ends.shape[0])[:, None], found, 0)


def _group_of(positions: Value, ends: Value) -> Value:
    return ops.convert(ops.reduce_sum(ops.convert(ends <= positions[:, None], DType.I32), 1), DType.I32)


def _rows_by_matrices(x: Value, matrices: Value, ends: Value) -> Value:
    rows, groups = x.shape[0], matrices.shape[0]
    is_static = sizes.is_static(rows, groups)
    height = sizes.minimum(sizes.ceil_div(rows, 2 * groups), _TALLEST) if is_static else _USUAL_HEIGHT
    count = sizes.minimum(sizes.floor_div(rows + groups * (height - 1), height), rows)
    blocks = _Blocks(ends, rows, height, count)
    # Gathering whole matrices as they lie in memory spares a transposition of each.
    turned = matrices.produced_by("transpose")
    if turned and turned["permutation"] == (0, 2, 1):
        chosen = ops.swap_axes(ops.gather(turned.operands[0], [blocks.groups]), 1, 2)
    else:
        chosen = ops.gather(matrices, [blocks.groups])
    return blocks.rows_of(blocks.fill(x) @ chosen)


def _sums_by_group(x: Value, y: Value, ends: Value) -> Value:
    """Each block gives a whole matrix, so the blocks are few and tall."""
    rows, groups = x.shape[0], ends.shape[0]
    blocks = _Blocks(ends, rows, sizes.maximum(sizes.ceil_div(rows, groups), 1), 2 * groups - 1)
    products = ops.dot_general(blocks.fill(x), blocks.fill(y), ([1], [1]), ([0], [0]))
    return ops.scatter(ops.full((groups, *products.shape[1:]), 0, products.dtype), [blocks.groups], products, "add")


@rule(aten._grouped_mm.default, GROUPED_MM)
def grouped_mm(a: Value, b: Value, ends: Value | None, bias: Value | None = None, _: DType | None = None) -> Value:
    """The groups of an operand that has two axes end at `ends`."""
    if bias is not None:
        raise UnsupportedError("eager takes no bias here")
    if ends is None:
        product = a @ b
    elif 0 in (*a.shape, *b.shape, *ends.shape):
        product = ops.full(result_shape(), 0, a.dtype)
    elif b.rank == 3:
        product = _rows_by_matrices(a, b, ends)
    elif a.rank == 3:
        product = ops.swap_axes(_rows_by_matrices(ops.swap_axes(b, 0, 1), ops.swap_axes(a, 1, 2), ends), 0, 1)
    else:
        b = ops.assume_shape(b, (a.shape[1], b.shape[1]), "the operands of a product must agree in size")
        product = _sums_by_group(ops.swap_axes(a, 0, 1), b, ends)
    return ops.convert(product, result_dtype())


@decomposition(GROUPED_MM)
def masked_products(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """For the Torch dialect, which has no use for rules. Every group sees every row."""
    positions = torch.arange(a.shape[0] if b.ndim == 3 else b.shape[0], device=a.device)
    starts = torch.nn.functional.pad(ends, (1, -1))
    inside = ((starts[:, None] <= positions) & (positions < ends[:, None]))[..., None]
    if b.ndim == 3:
        return torch.where(inside, torch.bmm(a.expand(b.shape[0], -1, -1), b), 0).sum(0)
    return torch.bmm(torch.where(inside, a.mT, 0).mT, torch.where(inside, b, 0))
