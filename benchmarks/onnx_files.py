"""`torchlower.compile` of an ONNX file against ONNX Runtime on that file."""

import functools

import torch

import torchlower
from benchmarks import peers, workloads
from benchmarks.timing import check_agreement, print_heading, print_means, print_row, race


@torch.no_grad()
def run(names):
    print_heading("ONNX files", "Model", "ONNX Runtime (ms)", "torchlower (ms)", "Ratio")
    ratios = {}
    for name in names:
        model = workloads.load(name)
        for sizes in workloads.SIZES[name]:
            args, label = workloads.inputs(name, sizes), workloads.label(name, sizes)
            ours = functools.partial(torchlower.compile(peers.exported(model, args, label)), *args)
            sides = {"theirs": peers.onnxruntime(model, args, label), "ours": ours}
            check_agreement(ours(), sides["theirs"]())
            theirs, ours = race(sides).values()
            ratios[label] = theirs.median / ours.median
            print_row(label, theirs, ours, f"{ratios[label]:.2f}x")
    print_means("Geometric mean", 3, [[ratio] for ratio in ratios.values()])
    return ratios
