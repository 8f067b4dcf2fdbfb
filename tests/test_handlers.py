"""Custom calls whose handlers let a module run."""

import itertools
import math

import pytest
import torch
from torch.export import Dim

import torchlower
from tests.helpers import assert_matches, slow
from torchlower import extend
from torchlower.ir import DType
from torchlower.targets.attributes import read_attribute
from torchlower.targets.writer import attribute

_numbers = itertools.count()
ROUTES = [
    {"engine": "native"},
    {"engine": "interpreter"},
    {"engine": "xla"},
    {"target": "stablehlo"},
    {"target": "linalg"},
    *slow({"engine": "iree"}),
]


def define(schema, kernel, fake, writes=()):
    operator = torch.library.custom_op(f"handled::op{next(_numbers)}", kernel, mutates_args=writes, schema=schema)
    operator.register_fake(fake)
    return operator


def runner(function, args, route, **options):
    if "target" in route:
        return torchlower.lower(function, args, **route, **options).compile()
    return torchlower.compile(function, args, **route, **options)


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_a_handler_gets_the_operators_own_arguments(route):
    def kernel(x, low, high, others, total, rows, mode, dtype, *, scale):
        assert (mode, others[0], type(rows[0]), rows[1]) == ('a "b"', None, int, 2)
        total += x.sum(0) * scale
        return (x.clamp(low, high) * rows[0]).to(dtype), others[1] // 2

    operator = define(
        "(Tensor x, Tensor? low, Tensor? high, Tensor?[] others, Tensor(a!) total, SymInt[] rows, str mode, "
        "ScalarType dtype, *, float scale) -> (Tensor, Tensor)",
        kernel,
        lambda x, low, high, others, total, rows, mode, dtype, scale: (x.to(dtype, copy=True), others[1].clone()),
        ["total"],
    )
    calls = []
    extend.custom_call(operator, 'my "kernel"', handler=lambda *a, **k: calls.append(1) or kernel(*a, **k))

    def program(x, bound, small, total):
        rest = [None, small], total, [x.shape[0], 2], 'a "b"', torch.float64
        y, _ = operator(x.t().sin().t(), None, bound, *rest, scale=0.5)
        return y + 1, *operator(x, bound, None, *rest, scale=-2.0)

    def inputs(rows):
        return [torch.randn(rows, 3), torch.rand(3), torch.tensor([200, 7], dtype=torch.uint8), torch.ones(3)]

    compiled = runner(program, tuple(inputs(4)), route, dynamic_shapes=({0: Dim("rows")}, None, None, None))
    for rows in (4, 6):
        ours = inputs(rows)
        theirs = [x.clone() for x in ours]
        assert_matches([compiled(*ours), ours], [program(*theirs), theirs])
    assert len(calls) == 4


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_a_result_of_the_wrong_type_is_an_error(route):
    operator = define("(Tensor x) -> Tensor", torch.neg, torch.empty_like)
    extend.custom_call(operator, handler=lambda x: x.numpy()[1:])
    with pytest.raises(Exception, match=r"handler of .* gave \(torch.float32\[2\]\) for \(torch.float32\[3\]\)"):
        runner(lambda x: operator(x) + 1, (torch.ones(3),), route)(torch.ones(3))


@pytest.mark.parametrize("route", ROUTES[1:], ids=str)
def test_a_handler_inside_a_branch(route):
    operator = define("(Tensor x) -> Tensor", lambda x: x.flip(0), torch.empty_like)
    extend.custom_call(operator, handler=operator)

    def program(x):
        return torch.cond(x.sum() > 0, lambda x: operator(x * 2), torch.cos, (x,))

    x = torch.rand(5)
    compiled = runner(program, (x,), route)
    assert_matches([compiled(x), compiled(-x)], [2 * x.flip(0), x.cos()])


def test_calls_whose_attributes_only_compare_equal_stay_apart():
    operator = define("(Tensor x, Scalar factor) -> Tensor", torch.mul, lambda x, factor: torch.empty_like(x))
    extend.custom_call(operator, handler=torch.mul)
    x = torch.ones(1)
    compiled = torchlower.compile(lambda x: [1 / operator(x, zero) for zero in (0.0, -0.0)], (x,), engine="interpreter")
    assert torch.cat(compiled(x)).tolist() == [math.inf, -math.inf]


def test_check_tells_a_wrong_handler_from_a_right_one():
    operator, x = define("(Tensor x) -> Tensor", torch.neg, torch.empty_like), torch.rand(5)
    for handler, agrees in ((torch.neg, True), (torch.abs, False)):
        extend.custom_call(operator, handler=handler)
        assert bool(torchlower.check(lambda x: operator(x).exp(), (x,), target="stablehlo")) == agrees


def test_a_later_registration_takes_the_handler_away():
    operator, x = define("(Tensor x) -> Tensor", torch.neg, torch.empty_like), torch.rand(5)
    extend.custom_call(operator, handler=operator)
    extend.custom_call(operator)
    with pytest.raises(torchlower.LoweringError, match="nothing supplies"):
        torchlower.compile(lambda x: operator(x), (x,))(x)
    with pytest.raises(torchlower.ArgumentError, match="must be a function"):
        extend.custom_call(operator, handler="neg")


def test_attributes_are_read_back():
    value = {"a b": [1, -2.5e-300, [True, []], math.inf], "text": 'é"\\\n}', "type": DType.U8, "inner": {"n": -3}}
    assert read_attribute(attribute(value)) == value


@pytest.mark.parametrize("route", [{"engine": "interpreter"}, {"target": "stablehlo"}], ids=str)
def test_a_handler_gets_a_complex_scalar_as_a_number(route):
    def kernel(x, factor):
        return x * factor.imag + factor.real

    operator = define("(Tensor x, Scalar factor) -> Tensor", kernel, lambda x, factor: torch.empty_like(x))
    extend.custom_call(operator, handler=kernel)
    x = torch.arange(3.0)
    assert_matches(runner(lambda x: operator(x, 1 - 2j), (x,), route)(x), kernel(x, 1 - 2j))
