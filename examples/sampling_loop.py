"""Control flow, randomness and state together: a noisy recurrent cell in a `scan` over any number of steps."""

import torch
from torch import nn
from torch._higher_order_ops import scan

import torchlower


class NoisyCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)
        self.register_buffer("hidden", torch.zeros(4))

    def forward(self, xs):
        def step(hidden, x):
            hidden = torch.tanh(self.mix(hidden) + x) + 0.1 * torch.randn_like(x)
            return hidden, hidden.clone()

        last, history = scan(step, self.hidden.clone(), xs)
        self.hidden.copy_(last)
        return history


def main(engine="xla"):
    model, any_length = NoisyCell(), ({0: torch.export.Dim("steps", min=1)},)
    run = torchlower.compile(model, torch.zeros(3, 4), engine=engine, dynamic_shapes=any_length)
    history = run(torch.zeros(5, 4))
    print(history)
    assert torch.equal(model.hidden, history[-1])  # the next call goes on from here


if __name__ == "__main__":
    main()
