"""Timing in turns, and printing what was measured."""

import ctypes
import functools
import gc
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from torchlower import trees
from torchlower.engines.native.runtime.peak import peak_flops

_SHORTEST_TURN = 0.04  # seconds


@dataclass(frozen=True)
class Timing:
    median: float  # seconds
    spread: float  # the interquartile range, as a share of the median

    def __str__(self):
        return f"{1000 * self.median:.1f} ±{50 * self.spread:.0f}%"


def _mean_time(function):
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _SHORTEST_TURN:
        function()
        calls += 1
    return elapsed / calls


def _wait_until_idle():
    """ONNX Runtime's threads spin for some 60 ms after a call, and would take a core from the next side."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return


def race(sides, seconds=5.0, min_rounds=7):
    """Times each side in turns. Each turn begins on idle cores, with untimed calls."""
    times = {name: [] for name in sides}
    gc.collect()  # what compiling left behind
    deadline = time.perf_counter() + seconds
    while len(next(iter(times.values()))) < min_rounds or time.perf_counter() < deadline:
        for name, function in sides.items():
            _wait_until_idle()
            _mean_time(function)
            times[name].append(_mean_time(function))
    quartiles = {name: statistics.quantiles(record) for name, record in times.items()}
    return {name: Timing(median, (high - low) / median) for name, (low, median, high) in quartiles.items()}


@functools.cache
def peak():
    """Floating-point operations per second in multiply-adds on registers, on all threads."""
    return peak_flops()


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def check_agreement(actual, expected, tolerance=1e-3):
    """No side is timed unless it agrees with eager to that share of each output's scale."""
    ours, theirs = [], []
    trees.flatten(actual, ours)
    trees.flatten(expected, theirs)
    for a, b in zip(ours, theirs, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance * float(b.abs().max()))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_means(label, first_column, rows):
    if means := [statistics.geometric_mean(column) for column in zip(*rows, strict=True)]:
        print_row(label, *[""] * (first_column - 1), *(f"{mean:.2f}x" for mean in means))


def print_heading(title, *columns):
    print(f"\n### {title}\n")
    print_row(*columns)
    print("|" + "---|" * len(columns))
