"""Factorizations and transforms of the inputs that OpInfo leaves out: degenerate, indefinite, long, and invalid."""

import pytest
import torch
from torch import linalg
from torch.export import Dim

import torchlower
from tests.helpers import assert_matches, interpreted


def awkward_matrices(n, dtype):
    random, thin = torch.randn(n, n, dtype=dtype), torch.randn(n, 2, dtype=dtype)
    one = torch.eye(n, dtype=dtype)
    unitary = linalg.qr(random).Q
    return torch.stack([random, thin @ thin.mH, 0 * one, one, one.roll(1, 0), unitary, 1 + 0 * one, random.triu(1)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_spectra_of_degenerate_matrices(dtype):
    def spectra(a):
        return linalg.svd(a), linalg.eigh(a + a.mH), linalg.eig(a)

    a = awkward_matrices(9, dtype)
    u, s, vh, values, vectors, general_values, general_vectors = interpreted(spectra, a)
    one, tolerance = torch.eye(9, dtype=dtype).expand_as(a), 200 * torch.finfo(dtype).eps
    assert_matches([s, values], [linalg.svdvals(a), linalg.eigvalsh(a + a.mH)], tolerance)
    assert_matches([u.mH @ u, vh @ vh.mH, vectors.mH @ vectors], [one] * 3, tolerance)
    assert_matches([u * s[:, None] @ vh, vectors * values[:, None] @ vectors.mH], [a, a + a.mH], tolerance)
    assert_matches(
        general_vectors * general_values[:, None],
        a.to(general_vectors.dtype) @ general_vectors,
        tolerance,
        cancels="a null vector gives 0",
    )


@pytest.mark.parametrize(("dtype", "hermitian"), [(torch.float64, False), (torch.complex128, True)], ids=str)
def test_an_indefinite_matrix_gets_lapacks_pivots(dtype, hermitian):
    def factor_and_solve(a, b):
        factors = linalg.ldl_factor(a, hermitian=hermitian)
        return factors, linalg.ldl_solve(*factors, b, hermitian=hermitian)

    a = torch.randn(6, 7, 7, dtype=dtype)
    a = (a + a.mH) * (1 - 0.9 * torch.eye(7))
    assert (linalg.ldl_factor(a, hermitian=hermitian).pivots < 0).any()
    b = torch.randn(6, 7, 2, dtype=dtype)
    assert_matches(interpreted(factor_and_solve, a, b), factor_and_solve(a, b), 1e-10)


def test_a_failed_factorization_fails_the_call():
    compiled = torchlower.compile(linalg.cholesky, (torch.eye(3),))
    with pytest.raises(Exception, match="not positive-definite"):
        compiled(-torch.eye(3))


def test_a_checked_solve_has_a_gradient_under_torch_compile():
    a, b = torch.randn(3, 3, requires_grad=True), torch.randn(3)
    solvers = torch.compile(lambda a, b: linalg.solve(a, b), backend="torchlower"), linalg.solve
    assert_matches(*(torch.autograd.grad(solve(a, b).sum(), a) for solve in solvers))


@pytest.mark.parametrize("n", [4096, 2 * 37 * 41, 1009])
def test_long_transforms(n):
    def transforms(x):
        return torch.fft.rfft(x), torch.fft.irfft(x, n)

    x = torch.randn(2, n)
    assert_matches(interpreted(transforms, x), transforms(x), 1e-5, cancels="each frequency sums every element")


def test_a_transform_of_any_length():
    example, x = torch.randn(2, 12), torch.randn(2, 701)
    spectrum = interpreted(lambda x: torch.fft.fft(x), example, dynamic_shapes=[{1: Dim("n")}], on=[x])
    assert_matches(spectrum, torch.fft.fft(x), 1e-5)
