"""Models that PT2E or torchao quantized, against their own `float32` form, both on the native engine."""

import copy
import functools

import torch
from torchao.quantization import Int8WeightOnlyConfig, IntxWeightOnlyConfig, PerGroup, quantize_
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.testing.pt2e._xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config

import torchlower
from benchmarks import workloads
from benchmarks.timing import check_agreement, print_heading, print_row, race


def _by_pt2e(model, x, **settings):
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True, **settings))
    prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    prepared(x)
    return convert_pt2e(prepared)


def _by_torchao(config, model, _):
    quantize_(model := copy.deepcopy(model), config)
    return model


def _cases():
    for name in ("resnet18", "resnet50", "mobilenet"):
        yield f"{name} 1", "PT2E, static", workloads.load(name), *workloads.inputs(name, (1,)), _by_pt2e
    layers = torch.nn.Sequential(torch.nn.Linear(2048, 8192), torch.nn.GELU(), torch.nn.Linear(8192, 2048)).eval()
    ways = {
        "PT2E, dynamic": functools.partial(_by_pt2e, is_dynamic=True),
        "torchao, `int8` weights": functools.partial(_by_torchao, Int8WeightOnlyConfig()),
        "torchao, `int4` weights": functools.partial(_by_torchao, IntxWeightOnlyConfig(torch.int4, PerGroup(32))),
    }
    for way, quantize in ways.items():
        for rows in (1, 256):
            yield f"Two wide layers, {rows}", way, layers, torch.randn(rows, 2048), quantize


@torch.no_grad()
def run(_):
    print_heading(
        "Models that were quantized before", "Model", "Quantized by", "`float32` (ms)", "Quantized (ms)", "Ratio"
    )
    for label, way, model, x, quantize in _cases():
        quantized = quantize(model, x)
        sides = {each: functools.partial(torchlower.compile(each, x), x) for each in (model, quantized)}
        check_agreement(sides[quantized](), quantized(x), 0.1)  # steps that round the other way add up
        whole, narrow = race(sides).values()
        print_row(label, way, whole, narrow, f"{whole.median / narrow.median:.2f}x")
