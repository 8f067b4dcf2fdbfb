"""Householder reflections with LAPACK's signs and storage, and the QR factorization."""

from torchlower.frontends.pytorch.rules.linalg import matrices as m
from torchlower.frontends.pytorch.rules.registry import aten, rule
from torchlower.ir import Size, Value, ops, sizes


def reflector(x: Value, k: Value) -> tuple[Value, Value, Value]:
    """`v`, `tau` and a real `beta` such that the adjoint of `1 - tau v v*` takes `x[k:]` to `[beta, 0, ...]`."""
    rows, head = m.row_numbers(x), m.row(x, k)
    rest = m.column_norms(ops.where(rows > k, x, 0))
    is_reduced = ops.eq(rest, 0) & ops.eq(ops.imag(head), 0)
    beta = ops.where(is_reduced, ops.real(head), -ops.copy_sign(ops.hypot(abs(head), rest), ops.real(head)))
    v = ops.where(rows > k, x / m.nonzero(head - beta), ops.eq(rows, k))
    return v, (beta - head) / m.nonzero(beta), beta


def reflect(a: Value, v: Value, tau: Value) -> Value:
    return a - tau * v * ops.reduce_sum(ops.conjugate(v) * a, -2, keepdim=True)


@rule(aten.geqrf)
def factor(a: Value) -> tuple[Value, Value]:
    """R with the reflectors below its diagonal, and their factors `tau`."""

    def step(k: Value, a: Value, taus: Value) -> list[Value]:
        rows, columns, x = m.row_numbers(a), m.column_numbers(a), m.column(a, k)
        v, tau, beta = reflector(x, k)
        stored = ops.where(rows > k, v, ops.where(ops.eq(rows, k), beta, x))
        a = ops.where(columns > k, reflect(a, v, ops.conjugate(tau)), ops.where(ops.eq(columns, k), stored, a))
        return [a, ops.where(ops.eq(m.row_numbers(taus), k), tau, taus)]

    count = sizes.minimum(*a.shape[-2:])
    packed, taus = ops.repeat(count, step, [a, ops.full((*a.shape[:-2], count, 1), 0, a.dtype)])
    return packed, taus[..., 0]


@rule(aten.ormqr)
def multiply(packed: Value, taus: Value, c: Value, left: bool = True, adjoint: bool = False) -> Value:
    """The product of `c` and the reflectors' product Q."""
    if not left:
        return m.adjoint(multiply(packed, taus, m.adjoint(c), True, not adjoint))
    count, factors = taus.shape[-1], (ops.conjugate(taus) if adjoint else taus)[..., None]

    def step(i: Value, c: Value) -> list[Value]:
        k, rows = i if adjoint else count - 1 - i, m.row_numbers(packed)
        return [reflect(c, ops.where(rows > k, m.column(packed, k), ops.eq(rows, k)), m.row(factors, k))]

    return ops.repeat(count, step, [c])[0]


def orthonormal_columns(packed: Value, taus: Value, count: Size) -> Value:
    return multiply(packed, taus, m.identity((*packed.shape[:-1], count), packed.dtype))


@rule(aten.linalg_householder_product)
def householder_product(packed: Value, taus: Value) -> Value:
    return orthonormal_columns(packed, taus, packed.shape[-1])


@rule(aten.linalg_qr)
def qr(a: Value, mode: str) -> tuple[Value, Value]:
    packed, taus = factor(a)
    count = a.shape[-2] if mode == "complete" else taus.shape[-1]
    q = ops.full((0,), 0, a.dtype) if mode == "r" else orthonormal_columns(packed, taus, count)
    return q, m.triangle(m.corner(packed, count, a.shape[-1]), upper=True)
