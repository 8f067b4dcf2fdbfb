"""Gradients on the native engine against finite differences, in f64, where rounding hides no fault."""

import functools

import pytest
import torch
import torch.nn.functional as F


def gradcheck(function, *shapes, dynamic=False):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    compiled = torch.compile(
        lambda *inputs: function(*inputs),
        backend="torchlower",
        fullgraph=True,
        dynamic=dynamic,
        options={"engine": "native"},
    )
    # The check runs each backward pass many times, so none may overwrite what was saved.
    with torch._functorch.config.patch(donated_buffer=False):
        torch.testing.assert_close(compiled(*inputs), function(*inputs), rtol=1e-11, atol=1e-11)
        assert torch.autograd.gradcheck(compiled, inputs, atol=1e-7, rtol=1e-6)


CONVOLUTIONS = {
    "padded": (F.conv2d, {"padding": 1}, (2, 3, 4, 5), (4, 3, 3, 3), 4),
    "strided": (F.conv2d, {"stride": (2, 3), "padding": (1, 0)}, (2, 2, 6, 7), (5, 2, 3, 2), 5),
    "pointwise strided": (F.conv2d, {"stride": 2}, (2, 4, 4, 3), (5, 4, 1, 1), 5),
    "wide": (F.conv2d, {"padding": 1}, (1, 17, 2, 3), (5, 17, 3, 3), 5),
    "depthwise": (F.conv2d, {"padding": 1, "groups": 9}, (2, 9, 3, 4), (9, 1, 3, 3), 9),
    "depthwise strided": (F.conv2d, {"stride": 2, "padding": 1, "groups": 4}, (2, 4, 6, 5), (4, 1, 3, 3), 4),
    "depthwise multiplied": (F.conv2d, {"groups": 3}, (2, 3, 4, 4), (6, 1, 2, 3), 6),
    "grouped": (F.conv2d, {"padding": 1, "groups": 2}, (2, 4, 3, 4), (6, 2, 3, 3), 6),
    "dilated": (F.conv2d, {"dilation": (2, 3), "padding": (2, 1)}, (2, 2, 5, 6), (4, 2, 3, 2), 4),
    "transposed": (F.conv_transpose2d, {"stride": 2, "padding": 1, "output_padding": 1}, (2, 3, 3, 2), (3, 4, 3, 3), 4),
    "transposed grouped": (F.conv_transpose1d, {"stride": 3, "dilation": 2, "groups": 2}, (2, 4, 4), (4, 3, 3), 6),
    "3d": (F.conv3d, {"stride": (1, 2, 1), "padding": 1}, (1, 2, 3, 4, 2), (3, 2, 2, 3, 2), 3),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    function, options, *shapes = CONVOLUTIONS[name]
    gradcheck(functools.partial(function, **options), *shapes)


VISIBLE = torch.tensor([[1, 0, 1, 1, 0], [0, 0, 0, 0, 1], [1, 1, 1, 1, 1]]).bool()
ATTENTIONS = {
    "plain": ({"scale": 0.7}, (2, 2, 3, 4), (2, 2, 5, 4)),
    "causal": ({"is_causal": True}, (1, 2, 9, 4), (1, 2, 9, 4)),
    "causal with more keys": ({"is_causal": True}, (1, 2, 3, 4), (1, 2, 5, 4)),
    "masked": ({"attn_mask": VISIBLE}, (2, 2, 3, 4), (2, 2, 5, 4)),
    "biased": ({"attn_mask": torch.linspace(-2, 2, 15).double().view(3, 5)}, (1, 2, 3, 4), (1, 2, 5, 4)),
    "grouped heads": ({"is_causal": True, "enable_gqa": True}, (2, 4, 3, 4), (2, 2, 3, 4)),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name):
    options, queries, keys = ATTENTIONS[name]
    gradcheck(functools.partial(F.scaled_dot_product_attention, **options), queries, keys, keys)


def test_attention_with_a_learned_bias():
    gradcheck(F.scaled_dot_product_attention, (1, 2, 3, 4), (1, 2, 5, 4), (1, 2, 5, 4), (2, 3, 5))


def test_attention_at_dynamic_sizes():
    gradcheck(functools.partial(F.scaled_dot_product_attention, is_causal=True), *[(2, 3, 5, 4)] * 3, dynamic=True)


MEAN, VARIANCE = torch.linspace(-1, 1, 4).double(), torch.linspace(0.5, 2, 4).double()
NORMS = {
    "layer": (lambda x, w, b: F.layer_norm(x, (9,), w, b), (2, 3, 9), 9, 9),
    "rms": (lambda x, w: F.rms_norm(x, (9,), w, 1e-6), (2, 3, 9), 9),
    "group": (lambda x, w, b: F.group_norm(x, 2, w, b), (2, 4, 3, 2), 4, 4),
    "instance": (lambda x, w, b: F.instance_norm(x, weight=w, bias=b), (2, 4, 5), 4, 4),
    "batch": (lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), (3, 4, 2, 3), 4, 4),
    "frozen batch": (lambda x, w, b: F.batch_norm(x, MEAN, VARIANCE, w, b), (3, 4, 2, 3), 4, 4),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(name):
    gradcheck(*NORMS[name])


@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "none"}, {"label_smoothing": 0.2, "weight": torch.linspace(0.5, 2, 11).double()}],
    ids=["mean", "each", "weighted and smoothed"],
)
def test_cross_entropy(options):
    labels = torch.tensor([3, -100, 0, 10, 3])
    gradcheck(lambda logits: F.cross_entropy(logits, labels, **options), (5, 11))


def test_cross_entropy_against_probabilities():
    gradcheck(lambda logits, others: F.cross_entropy(logits, others.softmax(1)), (3, 5), (3, 5))


def test_embedding_with_repeated_tokens_and_a_tied_head():
    tokens = torch.tensor([[1, 4, 1], [0, 1, 4]])
    gradcheck(lambda table: F.linear(F.embedding(tokens, table), table), (6, 5))
