"""No engine may lose a NaN or an overflow, skip a rounding, or saturate where PyTorch wraps."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import torchlower
from tests.helpers import ENGINES, assert_matches

INF, NAN = math.inf, math.nan


def planted(shape, value, fill=1.0):
    x = torch.full(shape, fill)
    x.view(-1)[x.numel() // 3] = value
    return x


def temptations(edges, large, square, small_bytes, fractions):
    """One program, so that each engine compiles once."""
    halves = fractions.bfloat16()
    return {
        "product with a mask": edges * (edges < 5),
        "product with zero": edges * 0,
        "difference from itself": edges - edges,
        "log of exp": edges.exp().log(),
        "quotient of exps": edges.exp() / (edges + 1).exp(),
        "root of a square": (edges * edges).sqrt(),
        "two factors": edges * 1e30 * 1e-30,
        "clamp": edges.clamp(-1, 1),
        "maximum": torch.maximum(edges, edges.flip(0)),
        "rounding by a large term": fractions + 2.0**23 - 2.0**23,
        "round trips": [fractions - fractions.to(narrow).float() for narrow in (torch.bfloat16, torch.float16)],
        "each step in bfloat16": (halves + 256 - 256).float(),
        "sum of rounded terms": (large.nan_to_num(1.0) * 1.001).bfloat16().float().sum(),
        "large extremes": [large.max(), large.min(), large.view(64, -1).amax(1)],
        "extremes of infinities": [(fractions - INF).amax(), (fractions + INF).amin()],
        "after a product": [(square @ square).relu(), (square @ square).clamp(-1, 1).amax(1)],
        "wrapped bytes": (small_bytes + small_bytes).amax(),
        "equal terms": [torch.ones_like(fractions).sum(), fractions[:1].expand(8).sum(), torch.full((4,), 2.0).prod()],
        "large angles": [(fractions * 8192).sin(), (fractions * 8192).cos()],
    }


def inputs():
    edges = torch.tensor([INF, -INF, NAN, 2.0, 95.0, 1e30, -3.0])
    fractions = torch.tensor([1.003, 100.3, -7.77, 0.4])
    return edges, planted((8192,), NAN), planted((128, 128), NAN), torch.full((8192,), 100, dtype=torch.int8), fractions


def assert_resists(run):
    torch.testing.assert_close(run(*inputs()), temptations(*inputs()), rtol=1e-5, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("engine", ENGINES)
def test_compile_keeps_every_edge(engine):
    assert_resists(torchlower.compile(temptations, inputs(), engine=engine))


@pytest.mark.parametrize(("target", "engine"), [("stablehlo", "xla"), ("torch", "iree"), ("tosa", "iree")])
def test_a_modules_text_keeps_every_edge(target, engine):
    assert_resists(torchlower.lower(temptations, inputs(), target=target).compile(engine))


@pytest.mark.parametrize("engine", ENGINES)
def test_the_gradient_of_a_maximum_shows_a_nan(engine):
    x = planted((2, 5), NAN).requires_grad_()
    compiled = torch.compile(lambda x: x.amax(1).sum(), backend="torchlower", options={"engine": engine})
    assert_matches(torch.autograd.grad(compiled(x), x), torch.autograd.grad(x.amax(1).sum(), x))


@pytest.mark.parametrize("engine", ENGINES)
def test_any_byte_but_zero_is_true(engine):
    mask = torch.tensor([255, 0, 2, 1] * 20, dtype=torch.uint8).view(torch.bool)
    constant = mask.flip(0).view(torch.uint8).mul(7).view(torch.bool)
    run = torchlower.compile(lambda mask: (mask.sum(), (~mask).sum(), (mask & constant).sum()), mask, engine=engine)
    assert [int(count) for count in run(mask)] == [60, 20, 40]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_rounding_after_a_scaled_layer_is_not_folded_away(engine):
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)

    def rounded(x):
        return layer(x) * 3 + 1.5 * 2**23 - 1.5 * 2**23

    assert torch.equal(torchlower.compile(rounded, x, engine=engine)(x), rounded(x))


AFTER_A_CONVOLUTION = {
    "threshold": lambda y: y > 0,
    "rounding": lambda y: (y * 4).round(),
    "integers": lambda y: y.relu().int(),
    "pooled threshold": lambda y: functional.max_pool2d(y, 2) != 0,
    "step": lambda y: functional.threshold(y, 0, -5),
    "sign": torch.sign,
}


@pytest.mark.parametrize("engine", ["native", "xla"])
@pytest.mark.parametrize("name", AFTER_A_CONVOLUTION)
def test_a_convolution_before_a_jump_is_exact(name, engine):
    kernel, x = torch.randint(1, 8, (32, 32, 3, 3)) / 8, torch.zeros(1, 32, 28, 28)
    x[0, :3, 9, 14] = 1

    def program(x):
        return AFTER_A_CONVOLUTION[name](functional.conv2d(x, kernel, padding=1))

    assert torch.equal(torchlower.compile(program, x, engine=engine)(x), program(x))


def test_two_updates_of_one_dynamic_tensor_stay_apart_in_the_torch_dialect():
    def program(x, places):
        zeros, half = torch.zeros(x.shape[0]), x.shape[0] // 2
        scattered = [zeros.index_put((places + step,), x[:2] + step) for step in (0, 1)]
        return *scattered, *(zeros.slice_scatter(x[:1], 0, half + step, half + step + 1) for step in (0, 1))

    args, shapes = (torch.arange(1.0, 9.0), torch.tensor([0, 2])), ({0: Dim.AUTO}, None)
    assert_matches(
        torchlower.lower(program, args, target="torch", dynamic_shapes=shapes).compile()(*args), program(*args)
    )


@pytest.mark.parametrize("engine", ["tosa", "iree"])
def test_an_int64_that_outgrows_tosa_is_an_error(engine):
    run = torchlower.lower(lambda x: x * x, torch.tensor([3]), target="tosa").compile(engine)
    assert run(torch.tensor([5])) == 25
    with pytest.raises(torchlower.ArgumentError, match="32 bits"):
        run(torch.tensor([1 << 16]))
