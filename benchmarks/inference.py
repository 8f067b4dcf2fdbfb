"""`torchlower.compile` against eager, and against Inductor with freezing."""

import functools
import statistics

import torch

import torchlower
from benchmarks import workloads
from benchmarks.timing import check_agreement, print_heading, print_row, race


@torch.no_grad()
def run(names):
    columns = ("Model", "Eager (ms)", "Inductor (ms)", "torchlower (ms)", "Against eager", "Against Inductor")
    print_heading("Inference on XLA", *columns, "Against the better")
    rows = []
    for name in names:
        model = workloads.load(name)
        for sizes in workloads.SIZES[name]:
            args = workloads.inputs(name, sizes)
            torch.compiler.reset()
            with torch._inductor.config.patch(freezing=True):
                inductor = torch.compile(model, dynamic=False)
                sides = {"eager": model, "inductor": inductor, "ours": torchlower.compile(model, args)}
                for side in sides.values():
                    check_agreement(side(*args), model(*args))
                times = race({label: functools.partial(side, *args) for label, side in sides.items()})
            ratios = [times[label].median / times["ours"].median for label in ("eager", "inductor")]
            rows.append([*ratios, min(ratios)])
            print_row(workloads.label(name, sizes), *times.values(), *(f"{ratio:.2f}x" for ratio in rows[-1]))
    means = (statistics.geometric_mean(column) for column in zip(*rows, strict=True))
    print_row("Geometric mean", "", "", "", *(f"{mean:.2f}x" for mean in means))
