"""From a loaded model to its first result, in a fresh process with an empty cache, and then in a second process."""

import os
import statistics
import tempfile
import time

import torch

import torchlower
from benchmarks import workloads
from benchmarks.timing import check_agreement, in_fresh_process, print_heading, print_means, print_row

_ROUNDS = 3  # one run can be off by half; Inductor is so far behind that one is enough


@torch.no_grad()
def _first_result(side, name, folder):
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TORCHLOWER_CACHE_DIR=folder, TMPDIR=folder)
    os.environ.pop("TORCHLOWER_CACHE_BYTES", None)
    tempfile.tempdir = None  # Inductor keeps its precompiled headers there, and not in its cache folder
    model, args = workloads.load(name), workloads.inputs(name, workloads.SIZES[name][0])
    expected, start = model(*args), time.perf_counter()
    if side == "inductor":
        result = torch.compile(model, dynamic=False, options={"freezing": True})(*args)
    else:
        result = torchlower.compile(model, args, engine=side)(*args)
    seconds = time.perf_counter() - start
    check_agreement(result, expected)
    return seconds


def _sharing_a_cache(name, *sides):
    with tempfile.TemporaryDirectory() as folder:
        return [in_fresh_process(_first_result, side, name, folder) for side in sides]


def run(names):
    columns = ("Model", "Inductor, cold (s)", "XLA, cold (s)", "Native, cold (s)", "Native, second process (s)")
    print_heading("The first result", *columns, "Against Inductor")
    ratios = {}
    for name in names:
        rounds = [_sharing_a_cache(name, "xla", "native", "native") for _ in range(_ROUNDS)]
        seconds = [*_sharing_a_cache(name, "inductor"), *map(statistics.median, zip(*rounds, strict=True))]
        ratios[name] = seconds[0] / seconds[2]
        print_row(name, *(f"{each:.1f}" for each in seconds), f"{ratios[name]:.1f}x")
    print_means("Geometric mean", len(columns), [[ratio] for ratio in ratios.values()])
    return ratios
