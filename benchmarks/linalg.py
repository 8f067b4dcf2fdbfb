"""Our Linalg against torch-mlir's, both compiled and run by IREE with the same flags."""

import functools
import tempfile
from pathlib import Path

import torch

import torchlower
from benchmarks import workloads
from benchmarks.lowering import lower_apart
from benchmarks.timing import check_agreement, print_heading, print_row, race
from torchlower.engines.engine import Code, get_engine


@torch.no_grad()
def run(names):
    print_heading("Linalg on IREE", "Model", "torch-mlir (ms)", "torchlower (ms)", "Ratio")
    ratios = {}
    for name in names:
        sizes = workloads.SIZES[name][0]
        model, args = workloads.load(name), workloads.inputs(name, sizes)
        module = torchlower.lower(model, args, target="linalg")
        types = [[slot.type for slot in slots] for slots in (module.signature.arguments, module.signature.results)]
        sides = {"ours": get_engine("iree").executable(Code(*types, str(module)))}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "theirs.mlir")
            seconds, failure = lower_apart("torch-mlir", "linalg-on-tensors", name, path)
            try:
                if seconds is not None:
                    sides["theirs"] = get_engine("iree").executable(Code(*types, path.read_text()))
            except torchlower.LoweringError:
                failure = "IREE cannot compile its text"
        for side in sides.values():
            check_agreement(side(args), [model(*args)])
        times = race({label: functools.partial(side, args) for label, side in sides.items()})
        if "theirs" in times:
            ratios[name] = times["theirs"].median / times["ours"].median
        ratio = f"{ratios[name]:.2f}x" if name in ratios else ""
        print_row(workloads.label(name, sizes), times.get("theirs", f"fails: {failure}"), times["ours"], ratio)
    return ratios
