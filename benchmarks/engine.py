"""The native engine alone: a large product, dynamic sizes, index checks, bf16, memory, and compile time by depth."""

import functools
import os
import time

import torch
from torch import nn
from torch.export import Dim

import torchlower
from benchmarks import peers, workloads
from benchmarks.timing import in_fresh_process, peak, print_heading, print_means, print_row, race, resident_bytes

_SIDE = 2048
_DYNAMIC = {"resnet50": (4,), "mobilenet": (8,), "minilm": (8, 64), "llama": (8, 64)}
_IN_BF16 = {"resnet50": (4,), "vit": (4,), "minilm": (8, 64), "bert": (1, 384)}


def _large_product():
    layer, x = nn.Linear(_SIDE, _SIDE), torch.randn(_SIDE, _SIDE)
    fast = torchlower.compile(layer, x)
    times = race({"eager": lambda: layer(x), "ours": lambda: fast(x)})
    print_heading(f"A product of {_SIDE} cubed", "Peak (GFLOP/s)", "Eager's share", "torchlower's share")
    print_row(f"{peak() / 1e9:.0f}", *(f"{2 * _SIDE**3 / timing.median / peak():.0%}" for timing in times.values()))


def _variants():
    columns = (
        "Model",
        "Static (ms)",
        "Dynamic (ms)",
        "Without index checks (ms)",
        "Dynamic over static",
        "Cost of checks",
    )
    print_heading("Dynamic sizes and index checks", *columns)
    for name, sizes in _DYNAMIC.items():
        model, args = workloads.load(name), workloads.inputs(name, sizes)
        shapes = tuple(dict.fromkeys(range(len(sizes)), Dim.AUTO) for _ in args)
        options = {"static": {}, "dynamic": {"dynamic_shapes": shapes}, "unchecked": {"check_indices": False}}
        times = race(
            {key: functools.partial(torchlower.compile(model, args, **each), *args) for key, each in options.items()}
        )
        static, dynamic, unchecked = (timing.median for timing in times.values())
        print_row(
            workloads.label(name, sizes), *times.values(), f"{dynamic / static:.2f}x", f"{static / unchecked - 1:+.1%}"
        )


def _bf16():
    print_heading("With bf16 products allowed", "Model", "OpenVINO in bf16 (ms)", "torchlower (ms)", "Ratio")
    ratios = []
    for name, sizes in _IN_BF16.items():
        model, args, label = workloads.load(name), workloads.inputs(name, sizes), workloads.label(name, sizes)
        torch.set_float32_matmul_precision("medium")
        ours = peers.engine(None)(model, args, label)
        torch.set_float32_matmul_precision("highest")
        sides, expected = {"theirs": peers.openvino(model, args, label, "bf16"), "ours": ours}, model(*args)
        for side in sides.values():
            torch.testing.assert_close(side(), expected, rtol=0, atol=0.1 * float(expected.abs().max()))
        times = race(sides)
        ratios.append([times["theirs"].median / times["ours"].median])
        print_row(label, *times.values(), f"{ratios[-1][0]:.2f}x")
    print_means("Geometric mean", 3, ratios)


@torch.no_grad()
def _memory(name):
    """A first compile loads the code and the caches that any model needs, so that they do not count."""
    args = workloads.inputs(name, workloads.SIZES[name][0])
    torchlower.compile(workloads.load(name), args)(*args)
    before, model = resident_bytes(), workloads.load(name)
    weights, fast = sum(x.nbytes for x in model.state_dict().values()), torchlower.compile(model, args, winograd=False)
    fast(*args)
    del model
    return weights, resident_bytes() - before


def _compile_seconds(layers):
    os.environ["TORCHLOWER_CACHE_BYTES"] = "0"
    torchlower.compile(nn.Conv2d(3, 3, 3), torch.randn(1, 3, 8, 8))
    blocks = [layer for _ in range(layers) for layer in (nn.Conv2d(32, 32, 3, 1, 1, groups=32), nn.ReLU6())]
    start = time.perf_counter()
    torchlower.compile(nn.Sequential(*blocks), torch.randn(1, 32, 56, 56))
    return time.perf_counter() - start


@torch.no_grad()
def run(_):
    _large_product()
    _variants()
    if torch.cpu._is_avx512_bf16_supported():
        _bf16()
    print_heading("Memory, once the model is dropped", "Model", "Weights (MB)", "Resident (MB)", "Ratio")
    for name in ("resnet50", "bert"):
        weights, resident = in_fresh_process(_memory, name)
        print_row(name, f"{weights / 1e6:.0f}", f"{resident / 1e6:.0f}", f"{resident / weights:.2f}x")
    print_heading("Compile time by depth", "30 depthwise layers (s)", "300 (s)", "Ratio")
    few, many = (in_fresh_process(_compile_seconds, layers) for layers in (30, 300))
    print_row(f"{few:.2f}", f"{many:.2f}", f"{many / few:.1f}x")
