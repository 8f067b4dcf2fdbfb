"""The model that `main.c` runs."""

import torch


def classifier():
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 256), torch.nn.GELU(), torch.nn.Linear(256, 3), torch.nn.Softmax(-1)
    return torch.nn.Sequential(*layers).eval(), (torch.randn(2, 4),)
