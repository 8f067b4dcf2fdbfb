"""NaN, infinities, signed zeros, ties and the ends of the integers, against eager."""

import pytest
import torch

import torchlower
from tests.special_values import differences, special_cases
from torchlower.diagnostics.conformance.backends import Backend
from torchlower.diagnostics.conformance.comparison import difference
from torchlower.driver.frontend import capture

pytestmark = pytest.mark.filterwarnings("ignore")

ELEMENTWISE = """
    abs acos acosh angle asin asinh atan atan2 atanh ceil copysign cosh div.floor_rounding div.trunc_rounding exp2 expm1
    floor fmax fmin frac frexp heaviside hypot log1p logaddexp logaddexp2 neg nextafter pow reciprocal round rsqrt
    sigmoid sign sinh sqrt tanh trunc xlogy nn.functional.elu nn.functional.softplus
"""
ALONG_AXES = """
    amax argmax argmin cummax cummin kthvalue logcumsumexp logsumexp median nanmedian sort topk unique softmax
    log_softmax scatter_reduce.amax bucketize linalg.vector_norm nn.functional.max_pool2d
    nn.functional.adaptive_max_pool2d nn.functional.multilabel_margin_loss nn.functional.nll_loss
"""
ON_INTEGERS = "abs bitwise_left_shift bitwise_right_shift floor_divide fmod gcd mul pow remainder"


@pytest.mark.parametrize("name", ELEMENTWISE.split())
def test_elementwise_on_special_values(name):
    assert differences(special_cases(name), signed_zeros=True) == []


@pytest.mark.parametrize("name", ALONG_AXES.split())
def test_ties_and_special_values_along_an_axis(name):
    assert differences(special_cases(name)) == []


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8], ids=str)
@pytest.mark.parametrize("name", ON_INTEGERS.split())
def test_the_ends_of_the_integers(name, dtype):
    assert differences(special_cases(name, dtype)) == []


OPERANDS = {
    "b": torch.tensor([True, False, True]),
    "u8": torch.tensor([200, 3, 1], dtype=torch.uint8),
    "i8": torch.tensor([-100, 3, 1], dtype=torch.int8),
    "i64": torch.tensor([2**40 + 1, -3, 1]),
    "f16": torch.tensor([0.1, -300.0, 2048.0], dtype=torch.float16),
    "f32": torch.tensor([0.1, -3.5, 2.0**24]),
    "i64 0-d": torch.tensor(259),
    "f64 0-d": torch.tensor(0.1, dtype=torch.float64),
}
NUMBERS = [True, -1, 300, 2**24 + 2, 0.1, 1e5]
MIXED = {
    "add": torch.add,
    "rsub": lambda a, b: torch.rsub(a, b, alpha=2),
    "mul": torch.mul,
    "div": torch.div,
    "floor_divide": torch.floor_divide,
    "remainder": torch.remainder,
    "pow": torch.pow,
    "eq": torch.eq,
    "lt": torch.lt,
    "clamp": lambda a, b: torch.clamp(a, max=b),
    "where": lambda a, b: torch.where(a > 2, a, b),
}


def _eager_accepts(function, *args):
    try:
        function(*args)
    except (RuntimeError, TypeError):
        return False
    return True


@pytest.mark.parametrize("name", MIXED)
def test_mixed_types(name):
    function, keys = MIXED[name], [(a, b) for a in list(OPERANDS)[:6] for b in [*OPERANDS, *NUMBERS] if a != b]
    keys = [(a, b) for a, b in keys if _eager_accepts(function, OPERANDS[a], OPERANDS.get(b, b))]
    if name == "pow":
        keys.remove(("b", True))  # PyTorch traces this as int64, and eager gives bool

    def program(operands):
        return [function(operands[a], operands.get(b, b)) for a, b in keys]

    ours = Backend("interpreter", portable=True).load(capture(program, (OPERANDS,)))(OPERANDS)
    found = {key: difference([a], [b], 1e-3) for key, a, b in zip(keys, ours, program(OPERANDS), strict=True)}
    assert {key: reason for key, reason in found.items() if reason} == {}


@pytest.mark.parametrize("size, stride", [((4, 4), 2), ((5, 9), 3)])
def test_convolution_with_input_left_over_runs_from_linalg(size, stride):
    model, x = torch.nn.Conv2d(2, 3, 3, stride), torch.randn(1, 2, *size)
    torch.testing.assert_close(torchlower.lower(model, x, target="linalg").compile()(x), model(x))


def test_constant_is_padded_by_a_dynamic_amount():
    def shifted(x):
        return torch.nn.functional.pad(torch.tensor([1.0, 2.0]), (x.shape[0], 5 - x.shape[0]))

    shapes = ({0: torch.export.Dim("n", max=4)},)
    compiled = torchlower.compile(shifted, torch.ones(2), dynamic_shapes=shapes, engine="interpreter")
    assert compiled(torch.ones(4)).tolist() == [0, 0, 0, 0, 1, 2, 0]


def test_kept_operator_stays_whole_where_sizes_depend_on_data():
    def program(x):
        return torch.nn.functional.gelu(x), torch.nn.functional.gelu(x[x > 0]), x[x < 0].softmax(0)

    x = torch.randn(9)
    module = torchlower.lower(program, x, keep=["aten.gelu"])
    assert str(module).count('name = "aten.gelu"') == 2
    torch.testing.assert_close(module.compile()(x), program(x))
