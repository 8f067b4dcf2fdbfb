"""Small programs that mix what compilers tend to get wrong. Each gives a model and its example inputs."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

PROGRAMS = {}


class Example(NamedTuple):
    model: nn.Module
    args: tuple
    has_gradients: bool = True
    dynamic_shapes: Any = None
    other_args: tuple | None = None


class Calling(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, *args):
        return self.function(*args, **self.layers)


def program(build):
    PROGRAMS[build.__name__] = build
    return build


@program
def pools_whose_last_window_overhangs():
    def pooled(x):
        means = [functional.avg_pool2d(x, 3, 2, 1, True, counts) for counts in (True, False)]
        return *means, functional.max_pool2d(x, 2, 3, 1, ceil_mode=True), functional.adaptive_avg_pool2d(x, (3, 5))

    return Example(Calling(pooled), (torch.randn(2, 3, 8, 6, requires_grad=True),))


@program
def grouped_transposed_convolution_under_a_training_norm():
    layers = nn.ConvTranspose2d(4, 6, 3, 2, 2, 1, groups=2, dilation=2, bias=False), nn.BatchNorm2d(6), nn.Softplus()
    return Example(nn.Sequential(*layers), (torch.randn(3, 4, 5, 4),))


@program
def writes_through_overlapping_views():
    def patched(x, scale):
        y = scale(x).clone()
        y[:, 1::2].mul_(3)
        y.t()[:2] += y.sum(1)
        y.diagonal().zero_()
        return y

    return Example(Calling(patched, scale=nn.Linear(5, 4)), (torch.randn(4, 5),))


@program
def integers_of_both_signs():
    def divided(a, b):
        return a // b, a % b, torch.fmod(a, b), a.div(b, rounding_mode="trunc"), a / b, (a > b) + a

    return Example(Calling(divided), (torch.tensor([9, -9, 9, -9, 0]), torch.tensor([4, 4, -4, -4, 7])), False)


@program
def repeated_indices_accumulate():
    def counted(ids, table):
        rows = table(ids)
        return rows.new_zeros(6, 3).index_add(0, ids.flatten(), rows.flatten(0, 1)), rows[:, [-1, 0]]

    return Example(Calling(counted, table=nn.Embedding(6, 3, padding_idx=2)), (torch.tensor([[5, 2, 5], [0, 5, 1]]),))


@program
def masked_attention_of_any_length():
    def attended(x, seen, project):
        q, k, v = project(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(q, k, v, seen[:, None, None]).transpose(1, 2).flatten(2)

    def inputs(length):
        return torch.randn(2, length, 6), torch.arange(length) < torch.tensor([[length], [2]])

    length = {1: Dim("length")}
    return Example(Calling(attended, project=nn.Linear(6, 24)), inputs(5), True, ((length, length),), inputs(9))
