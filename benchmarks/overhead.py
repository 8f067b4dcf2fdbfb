"""What one call costs when the model is too small to matter."""

import torch

import torchlower
from benchmarks.timing import check_agreement, print_heading, print_row, race


@torch.no_grad()
def run(_):
    model, x = torch.nn.Linear(8, 8), torch.randn(1, 8)
    sides = {"eager": model} | {
        engine: torchlower.compile(model, x, engine=engine) for engine in ("native", "xla", "iree")
    }
    for side in sides.values():
        check_agreement(side(x), model(x))
    times = race({key: lambda side=side: side(x) for key, side in sides.items()})
    print_heading("One call of `Linear(8, 8)`", "Eager (µs)", "Native (µs)", "XLA (µs)", "IREE (µs)")
    print_row(*(f"{1e6 * timing.median:.1f} ±{50 * timing.spread:.0f}%" for timing in times.values()))
