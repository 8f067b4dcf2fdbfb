"""`torchlower.train_step` against eager and Inductor, both with fused AdamW, at the larger batch."""

import copy
import functools

import torch

import torchlower
from benchmarks import workloads
from benchmarks.timing import check_agreement, peak, print_heading, print_means, print_row, race

_RATE = 1e-5


def _pytorch_step(model, loss_fn):
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, fused=True)

    def step(*batch):
        optimizer.zero_grad()
        loss = loss_fn(model, *batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def run(names):
    limit, loss_fn = peak(), workloads.classification_loss
    columns = ("Model", "Eager (ms)", "Inductor (ms)", "XLA (ms)", "XLA's share of the peak")
    print_heading("A training step with AdamW", *columns, "Against eager", "Against the better")
    rows = {}
    for name in names:
        sizes = workloads.SIZES[name][-1]
        model, batch = workloads.load(name).train(), workloads.training_batch(name, sizes)
        torch.compiler.reset()
        sides = {
            "eager": _pytorch_step(copy.deepcopy(model), loss_fn),
            "inductor": _pytorch_step(copy.deepcopy(model), torch.compile(loss_fn, dynamic=False)),
            "xla": torchlower.train_step(model, torch.optim.AdamW(model.parameters(), _RATE), loss_fn),
        }
        for _ in range(2):  # the second loss shows the first update
            expected, *others = (side(*batch) for side in sides.values())
            check_agreement(others, [expected] * len(others))
        times = race({key: functools.partial(side, *batch) for key, side in sides.items()})
        eager, inductor, xla = (timing.median for timing in times.values())
        share = 3 * workloads.operations(functools.partial(model, *batch[1:])) / xla / limit
        rows[label := workloads.label(name, sizes)] = [eager / xla, min(eager, inductor) / xla]
        print_row(label, *times.values(), f"{share:.0%}", *(f"{ratio:.2f}x" for ratio in rows[label]))
    print_means("Geometric mean", len(columns), rows.values())
    return {label: row[1] for label, row in rows.items()}
