"""`torchlower.compile` against eager, and against Inductor with freezing."""

import functools

import torch

import torchlower
from benchmarks import workloads
from benchmarks.timing import check_agreement, matmul_peak, print_heading, print_means, print_row, race


@torch.no_grad()
def run(names):
    peak = matmul_peak()
    columns = ("Model", "Eager (ms)", "Inductor (ms)", "XLA (ms)", "IREE (ms)", "XLA's share of the peak")
    print_heading("Inference", *columns, "XLA against eager", "XLA against the better", "IREE against the better")
    rows = {}
    for name in names:
        model = workloads.load(name)
        for sizes in workloads.SIZES[name]:
            args, label = workloads.inputs(name, sizes), workloads.label(name, sizes)
            torch.compiler.reset()
            with torch._inductor.config.patch(freezing=True):
                sides = {"eager": model, "inductor": torch.compile(model, dynamic=False)}
                sides |= {engine: torchlower.compile(model, args, engine=engine) for engine in ("xla", "iree")}
                for side in sides.values():
                    check_agreement(side(*args), model(*args))
                times = race({key: functools.partial(side, *args) for key, side in sides.items()})
            eager, inductor, xla, iree = (timing.median for timing in times.values())
            share = workloads.operations(functools.partial(model, *args)) / xla / peak
            rows[label] = [eager / xla, min(eager, inductor) / xla, min(eager, inductor) / iree]
            print_row(label, *times.values(), f"{share:.0%}", *(f"{ratio:.2f}x" for ratio in rows[label]))
    print_means("Geometric mean", len(columns), rows.values())
    print_means("The ResNets", len(columns), [row for label, row in rows.items() if label.startswith("resnet")])
    print(f"\nThe matmul peak was {peak / 1e9:.0f} GFLOP/s.")
    return {label: row[1] for label, row in rows.items()}
