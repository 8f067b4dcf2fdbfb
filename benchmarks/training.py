"""`torchlower.train_step` and the `torch.compile` back end against eager and Inductor, all with fused AdamW."""

import copy
import functools
import itertools
import os
import time

import torch

import torchlower
from benchmarks import workloads
from benchmarks.timing import check_agreement, in_fresh_process, print_heading, print_means, print_row, race

_RATE = 1e-5
_IN_BF16 = ("resnet18", "llama")


def _optimizer(model):
    return torch.optim.AdamW(model.parameters(), _RATE, fused=True)


def _pytorch_step(model, loss_fn):
    optimizer = _optimizer(model)

    def step(*batch):
        optimizer.zero_grad()
        loss = loss_fn(model, *batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def _workload(name):
    return workloads.load(name).train(), workloads.training_batch(name, workloads.SIZES[name][-1])


def _in_bf16(model, *batch):
    with torch.autocast("cpu", torch.bfloat16):
        return workloads.classification_loss(model, *batch)


def _speed(title, names, loss_fn, tolerance):
    columns = ("Model", "Eager (ms)", "Inductor (ms)", "`torch.compile` (ms)", "`train_step` (ms)")
    print_heading(title, *columns, "`torch.compile` against the better", "`train_step` against the better")
    rows = {}
    for name in names:
        model, batch = _workload(name)
        torch.compiler.reset()
        sides = {"eager": _pytorch_step(copy.deepcopy(model), loss_fn)}
        for backend in ("inductor", "torchlower"):
            sides[backend] = _pytorch_step(copy.deepcopy(model), torch.compile(loss_fn, backend=backend, dynamic=False))
        sides["step"] = torchlower.train_step(model, _optimizer(model), loss_fn)
        for _ in range(2):  # the second loss shows the first update
            expected, *others = (side(*batch) for side in sides.values())
            check_agreement(others, [expected] * len(others), tolerance)
        times = race({key: functools.partial(side, *batch) for key, side in sides.items()})
        eager, inductor, *ours = (timing.median for timing in times.values())
        rows[label := workloads.label(name, workloads.SIZES[name][-1])] = [min(eager, inductor) / x for x in ours]
        print_row(label, *times.values(), *(f"{ratio:.2f}x" for ratio in rows[label]))
    print_means("Geometric mean", len(columns), rows.values())
    return {label: row[1] for label, row in rows.items()}


def _first_step(name):
    """Its seconds, and the bytes of the arena, which holds all that the step computes."""
    from torchlower.engines.native.runtime.executable import idle_arena_bytes

    os.environ["TORCHLOWER_CACHE_BYTES"] = "0"
    model, batch = _workload(name)
    optimizer, start = _optimizer(model), time.perf_counter()
    step = torchlower.train_step(model, optimizer, workloads.classification_loss)
    step(*batch)
    return time.perf_counter() - start, idle_arena_bytes()


def _eager_peak(name):
    """The most bytes that PyTorch has allocated at once in a step whose gradients and state exist already."""
    model, batch = _workload(name)
    workloads.classification_loss(model, *batch).backward()
    with torch.profiler.profile(profile_memory=True) as profile:
        workloads.classification_loss(model, *batch).backward()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    return max(itertools.accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())))


def run(names):
    ratios = _speed("A training step", names, workloads.classification_loss, 1e-3)
    columns = ("Model", "First step (s)", "Eager's peak (MB)", "The arena (MB)")
    print_heading("The first step, and memory", *columns, "Ratio")
    shares = []
    for name in names:
        (seconds, arena), peak = in_fresh_process(_first_step, name), in_fresh_process(_eager_peak, name)
        shares.append([arena / peak])
        print_row(name, f"{seconds:.1f}", f"{peak / 1e6:.0f}", f"{arena / 1e6:.0f}", f"{arena / peak:.2f}x")
    print_means("Geometric mean", len(columns), shares)
    if torch.cpu._is_avx512_bf16_supported():
        _speed("Under autocast to bf16", [name for name in names if name in _IN_BF16], _in_bf16, 2e-2)
    return ratios
