"""The Bunch-Kaufman factorization of a symmetric or Hermitian matrix, in LAPACK's storage, and its solver.

D has blocks of one row or two. Both rows of a block of two have a negative pivot. A swap leaves earlier columns of L
as they are.
"""

import math

from torchlower.frontends.pytorch.rules.linalg import matrices as m
from torchlower.frontends.pytorch.rules.linalg.triangular import solve_triangular
from torchlower.frontends.pytorch.rules.registry import aten, rule
from torchlower.ir import DType, Value, ops

_THRESHOLD = (1 + math.sqrt(17)) / 8  # the one that minimizes the bound on the elements' growth


def _mirror(x: Value, hermitian: bool) -> Value:
    return ops.conjugate(x) if hermitian else x


def _choose_pivot(a: Value, k: Value) -> tuple[Value, Value]:
    """The row to swap in, and whether it joins row `k` in a block of two."""
    rows, size = m.row_numbers(a), m.pivot_size(a)
    own, below = m.entry(size, k, k), ops.where(rows > k, m.column(size, k), 0)
    largest, candidate = ops.reduce_max(below, -2, keepdim=True), ops.arg_reduce(below, "max", -2, keepdim=True)
    rivals = m.column(size, candidate)
    rival = ops.reduce_max(ops.where((rows >= k) & ops.ne(rows, candidate), rivals, 0), -2, keepdim=True)
    swaps = (own < _THRESHOLD * largest) & (own < _THRESHOLD * largest * (largest / rival))
    return ops.where(swaps, candidate, k), swaps & (m.row(rivals, candidate) < _THRESHOLD * rival)


def _eliminate(a: Value, k: Value, is_pair: Value, hermitian: bool) -> Value:
    x, y = m.column(a, k), m.column(a, k + 1)
    first, link, second = m.row(x, k), m.row(x, k + 1), m.row(y, k + 1)
    determinant = first * second - link * _mirror(link, hermitian)
    u = ops.where(is_pair, (x * second - y * link) / determinant, x / m.nonzero(first))
    w = ops.where(is_pair, (y * first - x * _mirror(link, hermitian)) / determinant, 0)
    rest = a - u * _mirror(m.transposed(x), hermitian) - w * _mirror(m.transposed(y), hermitian)
    columns, last = m.column_numbers(a), k + is_pair
    updated = ops.where(columns > last, rest, ops.where(ops.eq(columns, k), u, w))
    return ops.where((m.row_numbers(a) > last) & (columns >= k), updated, a)


@rule(aten.linalg_ldl_factor_ex)
def factor(a: Value, *, hermitian: bool, check_errors: bool) -> tuple[Value, Value, Value]:
    def step(k: Value, a: Value, pivots: Value, info: Value) -> list[Value]:
        rows, is_due = m.row_numbers(a), ops.eq(m.row(pivots, k), 0)
        partner, is_pair = _choose_pivot(a, k)
        last = k + is_pair
        swapped = m.swap_rows(m.transposed(m.swap_rows(a, last, partner)), last, partner)
        swapped = ops.where(m.column_numbers(a) >= k, m.transposed(swapped), a)
        code = ops.convert(ops.where(is_pair, -1 - partner, partner + 1), DType.I32)
        return [
            ops.where(is_due, _eliminate(swapped, k, is_pair, hermitian), a),
            ops.where(is_due & (rows >= k) & (rows <= last), code, pivots),
            m.first_failure(info, is_due & ~is_pair & ops.eq(m.entry(swapped, k, k), 0), k),
        ]

    a = m.from_lower_triangle(m.square(a), hermitian)
    start = [a, ops.full((*a.shape[:-1], 1), 0, DType.I32), m.per_matrix(a, 0, DType.I32)]
    packed, pivots, info = ops.repeat(a.shape[-1], step, start)
    if check_errors:
        m.check_status(info, "the matrix is singular")
    return m.triangle(m.from_lower_triangle(packed, hermitian), upper=False), pivots[..., 0], info[..., 0, 0]


@rule(aten.linalg_ldl_solve)
def solve(packed: Value, pivots: Value, b: Value, *, hermitian: bool) -> Value:
    packed, b = m.square(packed), m.with_batch(b, packed)
    if 0 in b.shape:
        return b
    rows, columns, pivots = m.row_numbers(packed), m.column_numbers(packed), ops.convert(pivots[..., None], DType.I64)
    is_pair = pivots < 0
    is_first = is_pair & ops.eq(ops.scan(ops.convert(is_pair, DType.I32), "add", -2) & 1, 1)
    is_second = is_pair & ~is_first
    partners, starts = ops.where(is_first, rows, abs(pivots) - 1), rows - ops.convert(is_second, DType.I64)

    def finish_swap(k: Value, lower: Value, order: Value) -> list[Value]:
        partner = m.row(partners, k)
        return [
            ops.where(columns < m.row(starts, k), m.swap_rows(lower, k, partner), lower),
            m.swap_rows(order, k, partner),
        ]

    start = [ops.where(columns < starts, packed, 0), ops.broadcast_to(rows, pivots.shape)]
    lower, order = ops.repeat(packed.shape[-1], finish_swap, start)
    y = solve_triangular(lower, m.take_along(b, -2, order), upper=False, unit=True)

    mates = ops.where(is_first, rows + 1, starts)
    blocks = m.from_lower_triangle(packed, hermitian)
    own = m.diagonal(blocks)[..., None]
    link = ops.reduce_sum(ops.where(ops.eq(columns, mates), blocks, 0), -1, keepdim=True)
    other = m.take_along(own, -2, mates)
    paired = (other * y - link * m.take_along(y, -2, mates)) / (own * other - link * _mirror(link, hermitian))
    x = solve_triangular(_mirror(m.transposed(lower), hermitian), ops.where(is_pair, paired, y / own), True, unit=True)
    return m.take_along(x, -2, ops.sort_with_positions(order, -2)[1])
