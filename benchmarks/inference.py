"""`torchlower.compile` against eager, Inductor, ONNX Runtime and OpenVINO.

BENCHMARK_PEERS, as in "onnxruntime,openvino", races only some of them.
"""

import functools
import os

import torch

from benchmarks import peers, workloads
from benchmarks.timing import check_agreement, peak, print_heading, print_means, print_row, race


@torch.no_grad()
def run(names):
    chosen = os.environ.get("BENCHMARK_PEERS", ",".join(peers.PEERS)).split(",")
    columns = ("Model", *(f"{peers.TITLES[name]} (ms)" for name in chosen), "torchlower (ms)", "Share of the peak")
    print_heading("Inference", *columns, "Against the best peer")
    ratios = {}
    for name in names:
        model = workloads.load(name)
        for sizes in workloads.SIZES[name]:
            args, label = workloads.inputs(name, sizes), workloads.label(name, sizes)
            builders = {**{each: peers.PEERS[each] for each in chosen}, "ours": peers.engine(None)}
            sides, expected = {key: build(model, args, label) for key, build in builders.items()}, model(*args)
            for side in sides.values():
                check_agreement(side(), expected)
            times = race(sides)
            *others, ours = (timing.median for timing in times.values())
            ratios[label] = min(others) / ours
            share = workloads.operations(functools.partial(model, *args)) / ours / peak()
            print_row(label, *times.values(), f"{share:.0%}", f"{ratios[label]:.2f}x")
    print_means("Geometric mean", len(columns), [[ratio] for ratio in ratios.values()])
    print(f"\nThe peak was {peak() / 1e9:.0f} GFLOP/s.")
    return ratios
