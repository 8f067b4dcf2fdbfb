"""From a model to text, against torch-mlir. Each side has a process of its own, so that its memory can be told."""

import functools
import multiprocessing
import re
import statistics
import time
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks import workloads
from benchmarks.timing import print_heading, print_row


def _text(side, target, model, args):
    if side == "torch-mlir":
        from torch_mlir import fx
    else:
        from torchlower import fx
    return str(fx.export_and_import(model, *args, output_type=target))


def _resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _lower(side, target, name, destination):
    model, args = workloads.load(name), workloads.inputs(name, workloads.SIZES[name][0])
    weights = sum(tensor.nbytes for tensor in {*model.parameters(), *model.buffers()})
    with torch.no_grad():
        model(*args)
    for parameter in model.parameters():
        parameter.sum()  # a checkpoint is mapped, and counts as loaded only once it is read
    _text(side, target, torch.nn.Linear(2, 2), (torch.ones(1, 2),))  # both sides import much on first use
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    before, start = _resident_bytes("VmRSS"), time.perf_counter()
    try:
        text = _text(side, target, model, args)
    except Exception as error:
        if side != "torch-mlir":
            raise
        return None, str(error).strip().splitlines()[0][:80]
    seconds, peak = time.perf_counter() - start, _resident_bytes("VmHWM")
    if destination:
        destination.write_text(text)
    return seconds, (peak - before) / weights


def lower_apart(side, target, name, destination=None):
    """Seconds, and the peak memory above the loaded model in units of its weights; or `None` and the failure."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_lower, side, target, name, destination).result()
        except BrokenProcessPool:
            if side != "torch-mlir":
                raise
            return None, "its process died"


def run(names):
    columns = ("Model", "torch-mlir (s)", "torchlower (s)", "Ratio", "torch-mlir's peak memory", "torchlower's")
    print_heading("From model to StableHLO text", *columns)
    ratios = {}
    for name in names:
        lower = functools.partial(lower_apart, target="stablehlo", name=name)
        (theirs, their_memory), (ours, our_memory) = lower("torch-mlir"), lower("torchlower")
        if theirs is None:
            print_row(name, f"fails: {their_memory}", f"{ours:.2f}", "", "", f"{our_memory:.1f}x")
            continue
        ratios[name] = theirs / ours
        print_row(
            name, f"{theirs:.1f}", f"{ours:.2f}", f"{ratios[name]:.1f}x", f"{their_memory:.1f}x", f"{our_memory:.1f}x"
        )
    if ratios:
        print_row("Geometric mean", "", "", f"{statistics.geometric_mean(ratios.values()):.1f}x", "", "")
    return ratios
