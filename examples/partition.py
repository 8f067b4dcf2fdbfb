"""Runs a model on the engine of `examples/back_end`, and what that engine lacks in eager PyTorch."""

import torch
from torch import nn

import torchlower


def main():
    layers = nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 4), nn.Tanh()
    model, x = nn.Sequential(*layers).eval(), torch.randn(8, 16)
    fast = torchlower.compile(model, (x,), engine="dense-unit", fallback="eager")
    torch.testing.assert_close(fast(x), model(x))
    print(fast.explain())


if __name__ == "__main__":
    main()
