"""The special functions over their whole range and at their edges, where OpInfo's samples do not go."""

import math

import mpmath
import pytest
import torch
from torch import special

from tests.helpers import interpreted

TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-11}
EDGES = [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, math.inf, -math.inf, math.nan]


def both_signs(low, high):
    magnitudes = torch.logspace(math.log10(low), math.log10(high), 151, dtype=torch.float64)
    return torch.cat([magnitudes, -magnitudes, torch.tensor(EDGES)])


def pairs(first, second):
    return torch.meshgrid(torch.as_tensor(first).double(), torch.as_tensor(second).double(), indexing="ij")


SHAPES = [0.01, 0.5, 3, 9.9, 10.1, 49, 51, 300, *EDGES]
# The function, its arguments, and the size below which a result is held to an absolute error, as near a root.
CASES = {
    "erfc": (special.erfc, [both_signs(1e-6, 9)], 0),
    "erfcx": (special.erfcx, [both_signs(1e-6, 9)], 0),
    "erfinv": (special.erfinv, [both_signs(1e-9, 2).tanh()], 0),
    "ndtri": (special.ndtri, [both_signs(1e-35, 0.9)], 0),
    "lgamma": (torch.lgamma, [both_signs(1e-20, 1e20)], 1),
    "digamma": (torch.digamma, [both_signs(1e-6, 1e3)], 1),
    "zeta": (special.zeta, pairs([1, 1.01, 2, 3, 7.5, 0.5], [1e-3, 0.7, 5, 1e4, 0, -2, -0.3, -21.7]), 0),
    "igamma": (torch.igamma, pairs(SHAPES, [*SHAPES, 45, 60, 280, 330]), 1e-2),
    "igammac": (torch.igammac, pairs(SHAPES, [*SHAPES, 45, 60, 280, 330]), 1e-1),
    "i0e": (special.i0e, [both_signs(1e-6, 1e6)], 0),
    "i1": (special.i1, [both_signs(1e-6, 80)], 0),
    "k0": (special.modified_bessel_k0, [both_signs(1e-6, 70)], 0),
    "k1": (special.scaled_modified_bessel_k1, [both_signs(1e-6, 1e6)], 0),
    "j0": (special.bessel_j0, [both_signs(1e-6, 1e3)], 0.1),
    "y0": (special.bessel_y0, [both_signs(1e-6, 1e3)], 0.1),
    "j1": (special.bessel_j1, [both_signs(1e-6, 1e3)], 0.1),
    "y1": (special.bessel_y1, [both_signs(1e-6, 1e3)], 0.1),
    "airy": (special.airy_ai, [both_signs(1e-6, 15)], 0.1),
}
# In f64, eager has only about seven digits of these in places.
EXACT = {
    "j0": lambda x: mpmath.besselj(0, x),
    "y0": lambda x: mpmath.bessely(0, x),
    "j1": lambda x: mpmath.besselj(1, x),
    "y1": lambda x: mpmath.bessely(1, x),
    "airy": mpmath.airyai,
    "igamma": lambda a, x: mpmath.gammainc(a, 0, x, regularized=True),
    "igammac": lambda a, x: mpmath.gammainc(a, x, regularized=True),
}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_a_function_is_precise_over_its_range(name, dtype):
    function, args, floor = CASES[name]
    args, tolerance = [arg.to(dtype).contiguous() for arg in args], TOLERANCES[dtype]
    expected = function(*(arg.double() for arg in args)).to(dtype)
    (actual,) = interpreted(function, *args)
    if name in EXACT and dtype is torch.float64:
        for place in ((actual - expected).abs() > tolerance * floor).nonzero().tolist():
            expected[*place] = float(EXACT[name](*(arg[*place].item() for arg in args)))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * floor, equal_nan=True)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_functions_of_the_representation_are_exact(dtype):
    info = torch.finfo(dtype)
    x = torch.tensor([*EDGES, info.max, info.tiny, info.tiny / 8, -info.tiny * info.eps, 0.3], dtype=dtype)
    exponents = torch.tensor([[0], [-3], [130], [-140], [1030], [5000]], dtype=torch.int32)

    def function(x, exponents):
        return torch.nextafter(x, x[:, None]), *torch.frexp(x), torch.ldexp(x.expand(6, -1), exponents)

    torch.testing.assert_close(
        interpreted(function, x, exponents), function(x, exponents), rtol=0, atol=0, equal_nan=True
    )
