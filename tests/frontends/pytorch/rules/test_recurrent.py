"""Recurrent layers, which OpInfo does not cover."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import torchlower
from tests.helpers import assert_matches, check_against_eager

pytestmark = pytest.mark.filterwarnings("ignore:The tensor attributes", "ignore:LSTM with projections")

LAYERS = {
    "tanh": lambda: nn.RNN(3, 4, 2, bidirectional=True),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False, batch_first=True),
    "gru": lambda: nn.GRU(3, 4, 2, bidirectional=True, batch_first=True),
    "lstm": lambda: nn.LSTM(3, 4, 2, dropout=0.5).eval(),
    "projected": lambda: nn.LSTM(3, 4, 2, bias=False, bidirectional=True, proj_size=2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_takes_any_length_and_batch(name):
    shapes = [{0: Dim("first"), 1: Dim("second")}]
    check_against_eager(LAYERS[name](), (torch.randn(5, 6, 3),), (torch.randn(9, 1, 3),), dynamic_shapes=shapes)


def test_a_layer_takes_an_initial_state_and_no_batch():
    check_against_eager(nn.LSTM(3, 4), (torch.randn(5, 3), (torch.randn(1, 4), torch.randn(1, 4))))


def test_a_program_may_differentiate_a_layer_itself():
    def gradient(x, hidden, *weights):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            output, _ = torch.gru(x, hidden, weights, False, 1, 0.0, False, False, False)
            return torch.autograd.grad(output.sum(), x)[0].detach()

    args = [torch.randn(shape) for shape in [(3, 2, 3), (1, 2, 4), (12, 3), (12, 4)]]
    assert_matches(torchlower.compile(gradient, args, engine="interpreter")(*args), gradient(*args))


def test_the_module_does_not_grow_with_the_length():
    layer = nn.LSTM(3, 4)
    short, long = (str(torchlower.lower(layer, torch.randn(length, 2, 3))) for length in (10, 1000))
    assert len(long.splitlines()) == len(short.splitlines())


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="eager has no fused layer to compare with")
@pytest.mark.parametrize("backwards", [False, True])
def test_the_gradient_of_the_fused_lstm(backwards):
    shapes = [(5, 2, 3), (16, 3), (16, 4), (16,), (16,), (2, 4), (2, 4)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    grads = [torch.randn(shape) for shape in [(5, 2, 4), (2, 4), (2, 4)]]

    def forward(*inputs):
        return torch.ops.aten.mkldnn_rnn_layer(*inputs, backwards, [], 2, 4, 1, True, False, False, True)

    def both(inputs, grads):
        *outputs, workspace = forward(*inputs)
        options = (backwards, 2, 4, 1, True, True, False, [], False, workspace)
        return outputs, torch.ops.aten.mkldnn_rnn_layer_backward(*inputs, *outputs, *grads, *options)

    outputs = forward(*inputs)[:3]
    expected = outputs, torch.autograd.grad(outputs, inputs, grads)
    args = ([tensor.detach() for tensor in inputs], grads)
    assert_matches(torchlower.compile(both, args)(*args), expected)
