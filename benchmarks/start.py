"""From a loaded model to its first result, in a fresh process with an empty cache, and then in a second process."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

import torchlower
from benchmarks import workloads
from benchmarks.timing import check_agreement, print_heading, print_means, print_row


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
        result = torchlower.compile(model, args)(*args)
    seconds = time.perf_counter() - start
    check_agreement(result, expected)
    return seconds


def _apart(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_first_result, *arguments).result()


def run(names):
    columns = ("Model", "Inductor, cold (s)", "XLA, cold (s)", "XLA, second process (s)")
    print_heading("The first result", *columns, "Ratio, cold")
    ratios = {}
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            seconds = [_apart(side, name, folder) for side in ("inductor", "xla", "xla")]
        ratios[name] = seconds[0] / seconds[1]
        print_row(name, *(f"{each:.1f}" for each in seconds), f"{ratios[name]:.1f}x")
    print_means("Geometric mean", len(columns), [[ratio] for ratio in ratios.values()])
    return ratios
