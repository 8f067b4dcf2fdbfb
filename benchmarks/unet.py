"""A small U-Net of the kind that diffusion models use: group norm, SiLU, attention in the middle, and upsampling."""

import itertools

import torch
from torch import nn
from torch.nn import functional


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)),
            *(nn.GroupNorm(32, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1)),
        )
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x):
        return self.shortcut(x) + self.layers(x)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.inputs, self.output = (
            nn.GroupNorm(32, width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )

    def forward(self, x):
        q, k, v = self.inputs(self.norm(x).flatten(2).mT).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + self.output(attended).mT.reshape(x.shape)


class UNet(nn.Module):
    def __init__(self, widths=(64, 128, 256)):
        super().__init__()
        steps = list(itertools.pairwise(widths))
        self.stem = nn.Conv2d(4, widths[0], 3, padding=1)
        self.encoders = nn.ModuleList(Residual(width, width) for width, _ in steps)
        self.downs = nn.ModuleList(nn.Conv2d(width, wider, 3, 2, 1) for width, wider in steps)
        self.middle = nn.Sequential(Residual(widths[-1], widths[-1]), Attention(widths[-1]))
        self.decoders = nn.ModuleList(Residual(wider + width, width) for width, wider in reversed(steps))
        self.head = nn.Sequential(nn.GroupNorm(32, widths[0]), nn.SiLU(), nn.Conv2d(widths[0], 4, 3, padding=1))

    def forward(self, x):
        x, skipped = self.stem(x), []
        for encoder, down in zip(self.encoders, self.downs, strict=True):
            skipped.append(encoder(x))
            x = down(skipped[-1])
        x = self.middle(x)
        for decoder in self.decoders:
            x = decoder(torch.cat([functional.interpolate(x, scale_factor=2.0), skipped.pop()], 1))
        return self.head(x)
