"""`quantized_types=True`, run on XLA and by IREE's own StableHLO front end."""

import re

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import torchlower
from tests.helpers import assert_matches, slow
from tests.passes.test_quantization import Function, assert_within_a_step, decomposed, dq, int8, layers, q8, quantized


def lower(model, args, **options):
    return torchlower.lower(model, args, quantized_types=True, **options)


def on_iree(module, *args):
    from iree.compiler import compile_str
    from iree.runtime import load_vm_flatbuffer

    flags = ["--iree-llvmcpu-target-cpu=host"]
    code = compile_str(str(module), target_backends=["llvm-cpu"], input_type="stablehlo", extra_args=flags)
    results = load_vm_flatbuffer(code, driver="local-sync").main(*(x.numpy() for x in args))
    return [torch.tensor(result.to_host()) for result in results]


@pytest.mark.parametrize("engine", ["xla", *slow("iree")])
def test_each_layer_is_within_one_step(engine):
    contractions, others = layers()
    model = Function(lambda a, b: [layer(a, b) for layer in contractions + others])
    args = int8(2, 4, 8, 7), int8(2, 4, 8, 7)
    module = lower(model, args)
    results = module.compile()(*args) if engine == "xla" else on_iree(module, *args)
    for actual, expected in zip(results, model(*args), strict=True):
        assert_within_a_step(actual, expected)
    assert "round_nearest_even" not in str(module)


def network():
    convolutions = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.Hardswish()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(72, 10))


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_whole_model_has_quantized_weights_and_products(per_channel):
    x = torch.randn(4, 3, 8, 8)
    model = quantized(network(), x, is_per_channel=per_channel)
    module = lower(model, x)
    text = str(module)
    products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", text)
    assert [line.count("!quant.uniform<i8") for line in products] == [2, 2, 2]
    assert all("!quant.uniform<i32" in line for line in products)
    assert len(re.findall(r'"stablehlo.constant".*!quant.uniform<i8', text)) == 3
    assert "bitcast_convert" not in text
    expected = model(x)
    step = expected.unique().diff().min()
    torch.testing.assert_close(module.compile()(x), expected, rtol=0, atol=1.01 * step)


def test_dynamic_sizes_and_sizes_that_depend_on_data():
    weight = int8(5, 6)

    def program(x):
        q = decomposed.quantize_per_tensor(x, 0.02, 130, 0, 255, torch.uint8)
        rows = dq(q8(x[x[:, 0] > 0], 0.03, 4), 0.03, 4)
        return (
            q,
            dq(q, 0.02, 130),
            functional.linear(rows, dq(weight, 0.01, 0)),
            rows.T @ dq(q8(rows, 0.03, 0), 0.03, 0),
        )

    module = lower(program, torch.randn(4, 6), dynamic_shapes=({0: Dim("rows", max=64)},))
    assert "tensor<?x6x!quant.uniform<i8:f32, " in str(module)
    x = torch.randn(9, 6)
    assert_matches(module.compile()(x), program(x), cancels="the products sum terms of both signs")


def test_computed_parameters_stay_arithmetic():
    x = torch.randn(4, 8)
    model = quantized(nn.Sequential(nn.Linear(8, 5)), x, is_per_channel=True, is_dynamic=True)
    module = lower(model, x)
    assert "uniform_dequantize" in str(module) and "uniform_quantize" not in str(module)
    assert_matches(module.compile()(x), model(x), cancels="the product sums terms of both signs")


def test_what_cannot_have_quantized_types_is_refused():
    x = torch.randn(4, 3, 8, 8)
    model = quantized(network(), x, is_per_channel=True)
    with pytest.raises(torchlower.LoweringError, match="weights='inline'"):
        lower(model, x, weights="external")
    for target in ("linalg", "tosa", "torch"):
        with pytest.raises(torchlower.LoweringError, match="quantized_types"):
            lower(model, x, target=target)
