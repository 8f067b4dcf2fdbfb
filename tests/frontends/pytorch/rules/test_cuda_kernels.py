"""The operators that only CUDA tensors trace to. A trace never runs them, so they can be called on CPU tensors."""

import copy

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torchlower
from tests.helpers import DEEP, assert_matches, gradients

aten = torch.ops.aten
NO_MODEL = nn.Identity()

KERNELS = {
    "flash": lambda q, k, v, p, causal: aten._scaled_dot_product_flash_attention(q, k, v, p, causal)[0],
    "efficient": lambda q, k, v, p, causal: aten._scaled_dot_product_efficient_attention(
        q, k, v, None, True, p, causal
    )[0],
    "cudnn": lambda q, k, v, p, causal: aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, p, causal)[0],
}


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_same_gradients(kernel, truth, args, **options):
    compiled = torch.compile(kernel, backend="torchlower", fullgraph=True, **options)
    assert_matches(gradients(compiled, NO_MODEL, args), gradients(truth, NO_MODEL, args), cancels=DEEP)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("causal, dynamic", [(False, True), (True, False)])
def test_attention(name, causal, dynamic):
    seen = torch.ones(5, 7, dtype=torch.bool).tril(2 if name == "flash" else 0) if causal else None
    assert_same_gradients(
        lambda *args: KERNELS[name](*args, 0.0, causal),
        lambda *args: functional.scaled_dot_product_attention(*args, seen),
        leaves((2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8)),
        dynamic=dynamic,
    )


def test_the_gradient_of_a_bias():
    assert_same_gradients(
        lambda q, bias: aten._scaled_dot_product_efficient_attention(q, q, q, bias.expand(2, 3, 8, 8), True)[0],
        lambda q, bias: functional.scaled_dot_product_attention(q, q, q, bias),
        leaves((2, 3, 8, 8), (3, 8, 8)),
    )


@pytest.mark.parametrize("name", KERNELS)
def test_the_backward_pass_drops_what_the_forward_pass_dropped(name):
    """With the identity for values, the output shows the mask."""
    args = [*leaves((2, 3, 8, 8), (2, 3, 8, 8)), torch.eye(8).repeat(2, 3, 1, 1).requires_grad_()]
    compiled = torch.compile(lambda *args: KERNELS[name](*args, 0.5, False), backend="torchlower")
    (output,), ours = gradients(compiled, NO_MODEL, args)
    kept = output != 0
    assert 0.35 < kept.float().mean() < 0.65 and not torch.equal(kept, compiled(*args) != 0)
    theirs = gradients(lambda q, k, v: ((q @ k.mT / 8**0.5).softmax(-1) * kept * 2) @ v, NO_MODEL, args)
    assert_matches(([output], ours), theirs, cancels=DEEP)


@pytest.mark.parametrize("name", ["flash", "efficient"])
def test_a_checkpoint_repeats_the_dropout_of_attention(name):
    """The gradient of the values is then the column sums of the weights that the forward pass showed."""
    model, q = nn.ParameterList([torch.eye(8).repeat(1, 1, 1, 1)]), torch.randn(1, 1, 8, 8)

    def loss(model, q):
        weights = checkpoint(lambda v: KERNELS[name](q, q, v * 1, 0.5, False), model[0], use_reentrant=False)
        return weights.sum(), weights

    before = copy.deepcopy(model)
    _, weights = torchlower.train_step(model, torch.optim.SGD(model.parameters(), 1.0), loss)(q)
    assert_matches(before[0] - model[0], weights.mT @ torch.ones(8, 8), cancels=DEEP)


def test_an_lstm_cell():
    assert_same_gradients(
        lambda x, h, c, a, b, *biases: aten._thnn_fused_lstm_cell(x @ a.T, h @ b.T, c, *biases)[:2],
        lambda x, h, c, *weights: torch.lstm_cell(x, (h, c), *weights),
        leaves((2, 3), (2, 5), (2, 5), (20, 3), (20, 5), (20,), (20,)),
    )


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_gru_cell(has_bias):
    assert_same_gradients(
        lambda x, h, a, b, *biases: aten._thnn_fused_gru_cell(x @ a.T, h @ b.T, h, *biases)[0],
        torch.gru_cell,
        leaves((2, 3), (2, 5), (15, 3), (15, 5), *[(15,)] * 2 * has_bias),
    )


def test_sampling():
    assert_same_gradients(
        lambda x, theta: aten.cudnn_grid_sampler(x, aten.cudnn_affine_grid_generator(theta, 2, 3, 4, 6)),
        lambda x, theta: functional.grid_sample(
            x, functional.affine_grid(theta, (2, 3, 4, 6), True), align_corners=True
        ),
        leaves((2, 3, 5, 7), (2, 2, 3)),
    )


@pytest.mark.skipif(torch.version.cuda is None, reason="it needs a CUDA build of PyTorch, though no GPU")
@pytest.mark.parametrize(
    "make, shape",
    [
        (lambda: nn.LSTMCell(8, 8), (2, 8)),
        (lambda: nn.GRUCell(8, 8), (2, 8)),
        (lambda: nn.GRU(8, 8), (3, 2, 8)),
        (lambda: nn.TransformerEncoderLayer(64, 2, 64), (4, 2, 64)),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout()), (2, 3, 8, 8)),
    ],
)
def test_fake_cuda_models_lower(make, shape):
    with FakeTensorMode(allow_non_fake_inputs=True), torch.device("cuda"):
        model, x = make(), torch.empty(shape)
    assert torchlower.lower(model, x, weights="external").signature.device.type == "cuda"
