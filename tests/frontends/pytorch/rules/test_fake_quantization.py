"""Fake quantization, which must round exactly as eager does."""

import copy

import pytest
import torch
from torch.ao import quantization

import torchlower
from tests.helpers import assert_matches

ENGINE = "interpreter"
SCALES, ZEROS = torch.tensor([0.125, 0.37]), torch.tensor([3.0, 6.0])

FORMS = {
    "numbers": lambda x, *_: torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15),
    "tensors": lambda x, s, z: torch.fake_quantize_per_tensor_affine(x, s[0].detach(), z[0].int(), 0, 15),
    "channels": lambda x, s, z: torch.fake_quantize_per_channel_affine(x, s.detach(), z.int(), 0, 0, 15),
    "fractional": lambda x, s, z: torch.fake_quantize_per_channel_affine(x, s.detach(), z.detach() + 0.25, 0, 0, 15),
    "learnable": lambda x, s, z: torch._fake_quantize_learnable_per_tensor_affine(x, s[:1], z[:1], 0, 15, 0.5),
    "learnable channels": lambda x, s, z: torch._fake_quantize_learnable_per_channel_affine(x, s, z, 0, 0, 15, 0.5),
}


@pytest.mark.parametrize("form", FORMS)
def test_values_and_gradients(form):
    def program(*args):
        y = FORMS[form](*args)
        return y, torch.autograd.grad((y * args[0].detach()).sum(), args, materialize_grads=True)

    args = [x.clone().requires_grad_() for x in (torch.arange(-40, 80).reshape(-1, 2).T / 16, SCALES, ZEROS)]
    assert_matches(torchlower.compile(program, args, engine=ENGINE)(*args), program(*args), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_values_that_are_not_finite(dtype):
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, 0.26], dtype=dtype)
    assert_matches(torchlower.compile(FORMS["numbers"], x, engine=ENGINE)(x), FORMS["numbers"](x), 0)


@pytest.mark.parametrize(
    "name", ["default_fused_act_fake_quant", "default_fused_wt_fake_quant", "default_fused_per_channel_wt_fake_quant"]
)
def test_fused_observer_goes_on_observing(name):
    model = getattr(quantization, name)()
    model(torch.randn(3, 20) * 1e-4)
    reference = copy.deepcopy(model)
    compiled = torchlower.compile(model, torch.zeros(3, 20), engine=ENGINE)
    for x in (torch.randn(3, 20) * 1e-4, torch.randn(3, 20) * 9, torch.rand(3, 20)):
        assert_matches(compiled(x), reference(x))
        assert_matches(model.state_dict(), reference.state_dict())


def test_quantize_and_dequantize_in_a_graph_that_pytorch_traced():
    def round_trip(x):
        return torch.quantize_per_tensor(x, 0.125, 3, torch.qint8).t().dequantize()

    x = torch.arange(-300, 300).reshape(2, -1) / 16
    assert_matches(torch.compile(round_trip, backend="torchlower", options={"engine": ENGINE})(x), round_trip(x), 0)
