"""`quantize=`, and models that were quantized before they came."""

import pytest
import torch
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_

import torchlower

ANY_ROWS = ({0: torch.export.Dim("rows")},)


def perceptron(dtype=torch.float32):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(203, 256), torch.nn.GELU(), torch.nn.Linear(256, 77)).to(dtype).eval()


def relative_error(fast, model, x):
    return ((fast(x) - model(x)).float().norm() / model(x).float().norm()).item()


def weight_bytes(fast):
    return fast._only.run._interface.constant_bytes


@pytest.mark.parametrize(
    ("quantize", "dtype", "bound", "share"),
    [("int8", torch.float32, 0.015, 1.3), ("int4", torch.float32, 0.13, 0.75), ("int8", torch.bfloat16, 0.02, 1.3)],
)
def test_weights_stay_narrow_and_results_near(quantize, dtype, bound, share):
    model = perceptron(dtype)
    fast = torchlower.compile(model, torch.randn(3, 203, dtype=dtype), dynamic_shapes=ANY_ROWS, quantize=quantize)
    assert fast.explain().count(f"{quantize} product") == 2
    assert weight_bytes(fast) < share * sum(x.numel() for x in model.parameters())
    for rows in (1, 130):
        assert 0 < relative_error(fast, model, torch.randn(rows, 203, dtype=dtype)) < bound


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_of_16_bits_are_not_widened(dtype):
    model, x = perceptron(dtype), torch.randn(1, 203, dtype=dtype)
    fast = torchlower.compile(model, x)
    assert weight_bytes(fast) < 2.6 * sum(x.numel() for x in model.parameters())
    assert relative_error(fast, model, x) < 0.01


def test_another_engine_gets_the_rounded_weights():
    model, x = perceptron(), torch.randn(5, 203)
    assert 0 < relative_error(torchlower.compile(model, x, engine="xla", quantize="int8"), model, x) < 0.01


def test_a_weight_that_is_not_finite_is_not_rounded():
    layer, x = torch.nn.Linear(64, 32), torch.rand(2, 64) + 1
    layer.weight.data[3, 5] = torch.inf
    torch.testing.assert_close(torchlower.compile(layer, x, quantize="int4")(x), layer(x))


def test_scores_that_are_ranked_are_not_rounded():
    router, x = torch.nn.Linear(64, 32), torch.randn(50, 64)

    def choose(x):
        return router(x).softmax(-1).topk(2)

    torch.testing.assert_close(torchlower.compile(choose, x, quantize="int4")(x), choose(x))


def test_an_unknown_width_is_refused():
    with pytest.raises(torchlower.LoweringError, match="quantize must be 'int8', 'int4' or None, not 8"):
        torchlower.compile(perceptron(), torch.randn(1, 203), quantize=8)


@pytest.mark.parametrize("config", [Int8WeightOnlyConfig, Int8DynamicActivationInt8WeightConfig])
def test_torchao_keeps_its_arithmetic_on_packed_kernels(config):
    model, x = torch.nn.Sequential(torch.nn.Linear(200, 77)), torch.randn(19, 200)
    quantize_(model, config())
    fast = torchlower.compile(model, x)
    assert "int8 product" in fast.explain()
    torch.testing.assert_close(fast(x), model(x), rtol=0, atol=2e-5)
