"""Models quantized with PT2E, and weight-only ones, on every target."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, IntxWeightOnlyConfig, PerGroup, quantize_
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.testing.pt2e._xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config

import torchlower
from examples.models import MODELS
from tests.helpers import slow
from tests.targets.tosa.harness import operators_in

decomposed = torch.ops.quantized_decomposed
ENGINES = {"tosa": "tosa", "stablehlo": "xla", "linalg": "iree"}
every_target = pytest.mark.parametrize("target", ENGINES)
with_slow_linalg = pytest.mark.parametrize("target", ["tosa", "stablehlo", *slow("linalg")])


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def quantized(model, x, fold=True, **config):
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(**config))
    prepared = prepare_pt2e(torch.export.export(model.eval(), (x,)).module(), quantizer)
    prepared(x)
    return convert_pt2e(prepared, fold_quantize=fold)


def run(model, arguments, target):
    module = torchlower.lower(model, arguments, target=target)
    return module.compile(engine=ENGINES[target])(*arguments), str(module)


def assert_within_a_step(actual, expected):
    """And mostly exact: an error of rounding mode or bias would be off by one everywhere."""
    assert actual.dtype == expected.dtype and expected.unique().numel() > 8
    difference = (actual.int() - expected.int()).abs()
    assert difference.max() <= 1 and difference.float().mean() < 0.1


def assert_integer_contractions(text, target, count):
    pattern = {
        "tosa": r'"tosa\.(?:\w*conv\dd|matmul)".*',
        "stablehlo": r"stablehlo\.(?:convolution|dot_general).*",
        "linalg": r"linalg\.(?:\w*conv\w*|\w*matmul\w*) .*",
    }[target]
    lines = re.findall(pattern, text)
    assert len(lines) == count
    assert all("xi8>" in line and "xi32>" in line and "f32" not in line for line in lines)


def dq(q, scale=0.05, zero_point=-7):
    return decomposed.dequantize_per_tensor(q, scale, zero_point, -128, 127, q.dtype)


def q8(x, scale, zero_point=3):
    return decomposed.quantize_per_tensor(x, scale, zero_point, -128, 127, torch.int8)


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def weights(*shape, axis=0):
    q, scales = int8(*shape), torch.rand(shape[axis], dtype=torch.float64) * 0.002 + 0.001
    return lambda: decomposed.dequantize_per_channel(q, scales, None, axis, -128, 127, torch.int8)


def layers():
    """Functions from two i8 images to an i8 tensor, each a layer of its own."""
    conv, depthwise, grouped, line = weights(6, 4, 3, 3), weights(8, 1, 3, 3), weights(6, 2, 1, 1), weights(5, 4, 3)
    transposed, linear, bias, whole = weights(4, 6, 3, 3, axis=1), weights(6, 7), torch.randn(6), int8(6, 7)
    int_bias = torch.randint(-900, 900, (6,), dtype=torch.int32)
    contractions = [
        lambda a, b: q8(F.conv2d(dq(a), conv(), bias, 2, 1), 0.1),
        lambda a, b: q8(F.relu6(F.conv2d(dq(a), conv(), dq(int_bias, 1e-3, 0), padding=2, dilation=2)), 0.04, -100),
        lambda a, b: q8(F.relu(F.conv2d(dq(a), depthwise(), padding=1, groups=4)), 0.03),
        lambda a, b: q8(F.conv2d(dq(a), grouped(), bias, groups=2), 0.03),
        lambda a, b: q8(F.conv1d(dq(a).flatten(2), line(), padding=1), 0.05),
        lambda a, b: q8(F.conv_transpose2d(dq(a), transposed(), bias, 2, 1), 0.05),
        lambda a, b: q8(F.linear(dq(a), linear(), bias), 0.05),
        lambda a, b: q8(F.linear(dq(a), dq(whole, 0.002, 11), bias), 0.05),
        lambda a, b: q8(dq(a) @ dq(b, 0.01, 5).mT, 0.2),
    ]
    others = [
        lambda a, b: q8(dq(a) + dq(b, 0.021, 40), 0.07),
        lambda a, b: q8(F.relu(dq(a) - dq(b[:, :1], 0.021, 40) + 0.33), 0.07),
        lambda a, b: q8(dq(a) * dq(b, 0.02, 1), 0.11),
        lambda a, b: q8(F.max_pool2d(dq(a), 3, 2, 1), 0.05, -7),
        lambda a, b: q8(F.avg_pool2d(dq(a), 3, 2, 1), 0.05, -7),
        lambda a, b: q8(F.avg_pool2d(dq(a), 3, 2, 1, ceil_mode=True, count_include_pad=False), 0.0213),
        lambda a, b: q8(F.avg_pool2d(dq(a), 2, divisor_override=3), 0.047),
        lambda a, b: q8(F.adaptive_avg_pool2d(dq(torch.cat([a, b])), 1), 0.0071),
        lambda a, b: q8(torch.cat([dq(a), dq(b, 0.02, 9)], 1).flatten(1), 0.043),
        lambda a, b: q8(F.interpolate(dq(a), scale_factor=2), 0.05, -7),
        lambda a, b: q8(F.hardswish(dq(a)), 0.03),
        lambda a, b: q8(torch.sigmoid(dq(a)), 1 / 256, -128),
    ]
    return contractions, others


@with_slow_linalg
def test_each_layer_is_within_one_step(target):
    contractions, others = layers()
    model = Function(lambda a, b: [layer(a, b) for layer in contractions + others])
    arguments = int8(2, 4, 8, 7), int8(2, 4, 8, 7)
    results, text = run(model, arguments, target)
    for actual, expected in zip(results, model(*arguments), strict=True):
        assert_within_a_step(actual, expected)
    if target == "tosa":
        assert not re.search(r"[x<]f32>", text)
        assert operators_in(text).keys() >= {
            "rescale",
            "avg_pool2d",
            "max_pool2d",
            "depthwise_conv2d",
            "matmul",
            "table",
        }


@pytest.mark.slow
def test_integer_tosa_runs_on_iree():
    contractions, others = layers()
    model = Function(lambda a, b: [layer(a, b) for layer in contractions + others])
    arguments = int8(2, 4, 8, 7), int8(2, 4, 8, 7)
    results = torchlower.lower(model, arguments, target="tosa").compile(engine="iree")(*arguments)
    for actual, expected in zip(results, model(*arguments), strict=True):
        assert_within_a_step(actual, expected)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.branch = nn.Conv2d(8, 8, 3, 1, 1)
        self.head = nn.Linear(8, 10)

    def forward(self, x):
        x = self.stem(x)
        return self.head(F.adaptive_avg_pool2d(F.relu(x + self.branch(x)), 1).flatten(1))


def assert_no_float_inside(text):
    """Floats appear only in the quantize of the input and the dequantize of the output."""
    lines = [line for line in text.splitlines() if '"tosa.' in line and "tosa.const" not in line]
    heavy = [at for at, line in enumerate(lines) if re.search(r"conv2d|rescale|pool2d", line)]
    assert not any("f32" in line for line in lines[heavy[0] : heavy[-1] + 1])


@every_target
@pytest.mark.parametrize(("per_channel", "fold"), [(True, True), (False, False)])
def test_a_pt2e_network(target, per_channel, fold):
    x = torch.randn(4, 3, 12, 12)
    model = quantized(Residual(), x, fold, is_per_channel=per_channel)
    (step,) = (node.args[1] for node in model.graph.output_node().all_input_nodes)
    actual, text = run(model, (x,), target)
    torch.testing.assert_close(actual, model(x), rtol=0, atol=step * 1.001)
    assert_integer_contractions(text, target, 3)
    if target == "tosa":
        assert_no_float_inside(text)


@pytest.mark.parametrize("target", ["stablehlo", "linalg"])
def test_a_dynamic_batch_and_the_tuned_path(target):
    contractions, _ = layers()
    model = Function(lambda a: [contractions[at](a, a) for at in (0, 6)])
    options = {"dynamic_shapes": (({0: torch.export.Dim("batch", max=16)},),)}
    assert_integer_contractions(str(torchlower.lower(model, int8(2, 4, 8, 7), target=target, **options)), target, 2)
    compiled, x = torchlower.compile(model, int8(2, 4, 8, 7), engine=ENGINES[target], **options), int8(5, 4, 8, 7)
    for actual, expected in zip(compiled(x), model(x), strict=True):
        assert_within_a_step(actual, expected)


@every_target
def test_dynamic_quantization(target):
    x = torch.randn(5, 32)
    model = quantized(nn.Linear(32, 16), x, is_per_channel=True, is_dynamic=True)
    actual, text = run(model, (x,), target)
    torch.testing.assert_close(actual, model(x))
    assert_integer_contractions(text, target, 1)


@with_slow_linalg
def test_unsigned_activations_and_asymmetric_channels(target):
    w, scales, zero_points = int8(6, 4, 3, 3), torch.rand(6) * 0.002 + 0.001, torch.randint(-20, 20, (6,))

    def program(x):
        x = decomposed.dequantize_per_tensor(x, 0.05, 131, 0, 255, torch.uint8)
        kernels = (decomposed.dequantize_per_channel(w, scales, z, 0, -128, 127, w.dtype) for z in (None, zero_points))
        return [
            decomposed.quantize_per_tensor(F.conv2d(x, k, padding=1), 0.1, 120, 0, 255, torch.uint8) for k in kernels
        ]

    x = torch.randint(0, 256, (1, 4, 6, 6), dtype=torch.uint8)
    for actual, expected in zip(run(Function(program), (x,), target)[0], program(x), strict=True):
        assert_within_a_step(actual, expected)


@with_slow_linalg
def test_every_decomposed_operator(target):
    bounds = -128, 127, torch.int8

    def program(x, scales, zero_points):
        chosen = decomposed.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8)
        per_token = decomposed.choose_qparams_per_token_asymmetric(x, torch.int8)
        tensor = decomposed.quantize_per_tensor.tensor(x, *chosen, *bounds)
        channel = decomposed.quantize_per_channel(x, scales, zero_points, 1, *bounds)
        token = decomposed.quantize_per_token(x, *per_token, *bounds)
        grouped = scales.view(4, 2), zero_points.view(4, 2)
        group = decomposed.quantize_per_channel_group(x, *grouped, -8, 7, torch.int8, 4)
        return [
            *(tensor, channel, token, group),
            decomposed.quantize_per_tensor(x * 1e4, 0.1, 5, -(2**15), 2**15 - 1, torch.int16),
            decomposed.dequantize_per_tensor.tensor(tensor, *chosen, *bounds),
            decomposed.dequantize_per_channel(channel, scales, zero_points, 1, *bounds, out_dtype=torch.float16),
            decomposed.dequantize_per_token(token, *per_token, *bounds, torch.float32),
            decomposed.dequantize_per_channel_group(group, *grouped, -8, 7, torch.int8, 4, torch.float32),
            decomposed.choose_qparams_symmetric.tensor(x, -128, 127, 1e-7, torch.int8)[0].float(),
            decomposed.choose_qparams_per_token(x, torch.int8)[0].float(),
            decomposed.convert_element_type.no_fuse(x, torch.float16),
        ]

    arguments = torch.randn(4, 8), torch.rand(8) * 0.1 + 0.01, torch.randint(-3, 3, (8,))
    torch.testing.assert_close(run(Function(program), arguments, target)[0], program(*arguments))


def stored_bytes(text):
    return sum(len(digits) // 2 for digits in re.findall(r'dense<"0x(\w+)">', text))


def torchao_linear(config):
    model = nn.Sequential(nn.Linear(64, 48, bias=False))
    quantize_(model, config)
    return model


def packed_int8():
    w, scales = int8(48, 64), torch.rand(48) * 0.01
    return Function(lambda x: torch._weight_int8pack_mm(x, w, scales))


def packed_int4():
    w = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.randint(0, 16, (48, 64), dtype=torch.int32), 1)
    scales_and_zeros = torch.rand(2, 48, 2) * 0.1
    return Function(lambda x: torch.ops.aten._weight_int4pack_mm_for_cpu(x, w, 32, scales_and_zeros))


def grouped_int4():
    w, scales = torch.randint(-8, 8, (48, 64), dtype=torch.int8), torch.rand(48, 2) * 0.1
    arguments = w, scales, None, -8, 7, torch.int8, 32, torch.float32
    return Function(lambda x: F.linear(x, decomposed.dequantize_per_channel_group(*arguments)))


WEIGHT_ONLY = {
    "torchao_int8": (lambda: torchao_linear(Int8WeightOnlyConfig()), 8),
    "torchao_int4": (lambda: torchao_linear(IntxWeightOnlyConfig(torch.int4, PerGroup(32))), 4),
    "packed_int8": (packed_int8, 8),
    "packed_int4": (packed_int4, 4),
    "grouped_int4": (grouped_int4, 4),
}


@every_target
@pytest.mark.parametrize("name", WEIGHT_ONLY)
def test_weight_only_layers_stay_packed(name, target):
    build, bits = WEIGHT_ONLY[name]
    model, x = build(), torch.randn(3, 64)
    actual, text = run(model, (x,), target)
    torch.testing.assert_close(actual, model(x))
    scales_and_zeros = 2 * 48 * 2 * 4
    assert 0 <= stored_bytes(text) - 48 * 64 * bits // 8 <= scales_and_zeros


@pytest.fixture(scope="module")
def resnet():
    images = F.interpolate(torch.randn(4, 3, 14, 14, generator=torch.Generator().manual_seed(0)), 224, mode="bilinear")
    return quantized(MODELS["resnet18"].load(), images[:1], is_per_channel=True), images


@pytest.mark.slow
@every_target
def test_resnet_gives_the_same_top_class(resnet, target):
    model, images = resnet
    module = torchlower.lower(model, (images[:1],), target=target)
    compiled = module.compile(engine=ENGINES[target], engine_options={"level": "8k"} if target == "tosa" else None)
    for image in images.split(1):
        assert compiled(image).argmax() == model(image).argmax()
    assert_integer_contractions(str(module), target, 21)
    if target == "tosa":
        assert_no_float_inside(str(module))
        assert operators_in(module)["transpose"] <= 2


def as_separate_layers(model, x):
    """A module from every quantized activation that a layer reads to every one that it writes, and its arguments."""
    interpreter = torch.fx.Interpreter(model, garbage_collect_values=False)
    interpreter.run(x)
    graph, copies = torch.fx.Graph(), {}
    activations = model.graph.find_nodes(op="call_function", target=decomposed.quantize_per_tensor.default)
    given = {
        node: graph.placeholder(f"given_{node.name}")
        for node in [*model.graph.find_nodes(op="placeholder"), *activations]
    }
    for node in model.graph.nodes:
        if node.op in ("get_attr", "call_function"):
            copies[node] = graph.node_copy(node, (copies | given).__getitem__)
    graph.output([copies[node] for node in activations])
    return torch.fx.GraphModule(model, graph), tuple(interpreter.env[node] for node in given)


@pytest.mark.slow
@every_target
def test_each_layer_of_resnet_is_within_one_step(resnet, target):
    model, arguments = as_separate_layers(resnet[0], resnet[1][:1])
    for actual, expected in zip(run(model, arguments, target)[0], model(*arguments), strict=True):
        assert_within_a_step(actual, expected)


def test_the_integer_core_has_no_floats():
    x = torch.randn(1, 3, 12, 12)
    model = quantized(Residual(), x, is_per_channel=True)
    expected = model(x)
    core, (image,), (logits,) = torchlower.integer_core(model)
    q = image.quantize(x)
    assert torch.equal(logits.dequantize(core(q)), expected) and torch.equal(model(x), expected)
    actual, text = run(core, (q,), "tosa")
    assert (actual.int() - core(q).int()).abs().max() <= 1
    assert not re.search(r"[x<]f32>", text)


def test_a_float_boundary_has_no_integer_core():
    model = torch.export.export(nn.Linear(2, 2), (torch.randn(1, 2),)).module()
    with pytest.raises(torchlower.LoweringError, match=r"the input .* does not go through one quantize_per_tensor"):
        torchlower.integer_core(model)


@pytest.mark.slow
@pytest.mark.skipif("VELA" not in os.environ, reason="VELA must name the `vela` command of an environment of its own")
@pytest.mark.parametrize("accelerator", ["ethos-u55-128", "ethos-u65-256", "ethos-u85-512"])
def test_vela_compiles_resnet(resnet, accelerator, tmp_path):
    core, (image,), _ = torchlower.integer_core(resnet[0])
    torchlower.lower(core, (image.quantize(resnet[1][:1]),), target="tosa").save(tmp_path / "resnet.mlir")
    translate = Path(sys.executable).with_name("tosa-translate")
    subprocess.run([translate, "--serialize", "resnet.mlir", "-o", "resnet.tosa"], cwd=tmp_path, check=True)
    command = [os.environ["VELA"], "resnet.tosa", "--accelerator-config", accelerator, "--output-format", "raw"]
    vela = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert vela.returncode == 0, vela.stderr
    assert re.search(r"CPU operators = 0 ", vela.stdout)
