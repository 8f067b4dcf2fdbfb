"""A `torch.library` operator lowered by a rule of its own, inside a module that arrives as one named composite."""

import torch
from torch import nn

import torchlower
from torchlower import extend


@torch.library.custom_op("example::soft_cap", mutates_args=())
def soft_cap(x: torch.Tensor, limit: float) -> torch.Tensor:
    return torch.tanh(x / limit) * limit


@soft_cap.register_fake
def _(x, limit):
    return torch.empty_like(x)


@extend.rule(soft_cap)
def _(x, limit):
    return extend.ops.tanh(x / limit) * limit


@extend.composite("example.capped_head")
class CappedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 2)

    def forward(self, x):
        return soft_cap(self.project(x), 0.5)


def main(target="stablehlo"):
    model, x = CappedHead(), torch.randn(3, 4)
    module = torchlower.lower(model, x, target=target)
    print(module)
    torch.testing.assert_close(module.compile()(x), model(x))


if __name__ == "__main__":
    main()
