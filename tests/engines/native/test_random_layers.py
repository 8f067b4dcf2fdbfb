"""Layers of random shapes, mostly small and odd, whose results and gradients meet every edge of the templates."""

import random

import pytest
import torch
from torch.nn import functional

import torchlower
from tests.helpers import slow

SIZES = [1, 1, 2, 3, 5, 6, 7, 8, 9, 13, 16, 17, 33, 48, 49, 64, 70]


def attention(draw):
    batch, heads, group = (draw.choice([1, 2, 3]) for _ in range(3))
    queries, keys, depth = (draw.choice(SIZES) for _ in range(3))
    shapes = [(batch, heads * group, queries, depth), *[(batch, heads, keys, depth)] * 2]
    options = draw.choice([{}, {"is_causal": True}, {"attn_mask": torch.rand(batch, 1, queries, keys) > 0.3}])
    return lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options), shapes


def convolution(draw):
    rank, groups = draw.choice([1, 2, 2, 2, 3]), draw.choice([1, 1, 2, draw.choice(SIZES)])
    inputs, outputs = (draw.choice(SIZES if groups < 3 else [1, 1, 1, 2]) for _ in range(2))
    window, stride, dilation = (
        [draw.choice(x) for _ in range(rank)] for x in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 2])
    )
    padding = [draw.randrange(k) for k in window]
    image = [k * d + draw.choice(SIZES[: 13 if rank < 3 else 5]) for k, d in zip(window, dilation, strict=True)]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    is_transposed = draw.random() < 0.25
    operator = getattr(functional, f"conv{'_transpose' * is_transposed}{rank}d")
    weights = (inputs * groups, outputs) if is_transposed else (outputs * groups, inputs)
    shapes = [(draw.choice([1, 2, 3]), inputs * groups, *image), (*weights, *window), (outputs * groups,)]
    return lambda x, w, b: operator(x, w, b, **options), shapes


def residual_block(draw):
    channels, side = draw.choice([8, 33, 64]), draw.choice([7, 12, 29])
    groups = draw.choice([1, channels])

    def function(x, w, scale, shift):
        y = functional.batch_norm(functional.conv2d(x, w, padding=1, groups=groups), None, None, scale, shift, True)
        return functional.conv2d(functional.silu(y), w, padding=1, groups=groups) + y

    return function, [(3, channels, side, side), (channels, channels // groups, 3, 3), (channels,), (channels,)]


def feed_forward(draw):
    rows, width, hidden = draw.choice(SIZES) * draw.choice([1, 20]), draw.choice(SIZES) + 2, draw.choice(SIZES)

    def function(x, scale, up, down):
        y = functional.layer_norm(x, (width,), scale)
        return functional.linear(functional.gelu(functional.linear(y, up)), down) + y

    return function, [(2, rows, width), (width,), (hidden, width), (width, hidden)]


@pytest.mark.parametrize("make", [attention, convolution, residual_block, feed_forward])
@pytest.mark.parametrize("seed", [*range(3), *slow(*range(3, 80))])
def test_a_step_of_descent_agrees_with_eager(make, seed):
    torch.manual_seed(seed)
    function, shapes = make(random.Random(seed))
    tensors = torch.nn.ParameterList([torch.randn(shape) for shape in shapes])
    exact = [x.detach().double().requires_grad_() for x in tensors]
    expected = function(*exact)
    weights = torch.randn(expected.shape)
    gradients = torch.autograd.grad(expected, exact, weights.double())

    def loss_fn(tensors, weights):
        result = function(*tensors)
        return (result * weights).sum(), result

    options = {"cpu": "x86-64-v3"} if seed % 2 and torch.cpu._is_avx2_supported() else None
    step = torchlower.train_step(tensors, torch.optim.SGD(tensors, 1), loss_fn, engine="native", engine_options=options)
    pairs = [
        (step(weights)[1], expected),
        *zip(tensors, (x - g for x, g in zip(exact, gradients, strict=True)), strict=True),
    ]
    for actual, wanted in pairs:  # sums of products that cancel, so the error goes with the largest element
        torch.testing.assert_close(actual.double(), wanted, rtol=0, atol=3e-5 * wanted.abs().max().item())
