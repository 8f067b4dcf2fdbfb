"""Small programs that between them use every spelling and decomposition. Each makes its inputs at any batch size."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.export import Dim

aten = torch.ops.aten


@dataclass(frozen=True)
class Case:
    function: Callable
    inputs: Callable

    def dynamic_shapes(self):
        batch = Dim("batch", min=2, max=64)
        pairs = zip(self.inputs(7), self.inputs(9), strict=True)
        return tuple({axis: batch for axis in range(a.ndim) if a.shape[axis] != b.shape[axis]} for a, b in pairs)


CASES = {}


def case(inputs):
    def register(function):
        CASES[function.__name__] = Case(function, inputs)
        return function

    return register


@case(lambda n: (torch.randn(n, 4, 6),))
def views(x):
    return (
        x.flatten(0, 1) + 1,
        x.transpose(1, 2).reshape(-1, 24),
        x.unflatten(2, (2, 3))[:, -1, 0],
        x[-1],
        x[:, :1].expand(-1, 3, 6).repeat(1, 2, 1),
        *x.split([1, 5], -1),
        *x.chunk(2, 1),
        x[:, None, :1].squeeze((1, 2)),
        torch.stack(x.unbind(1)[:2]),
    )


@case(lambda n: (torch.randn(n, 5), torch.randint(-5, 5, (n, 5))))
def scalars(x, i):
    return (
        x * 2 + 1.5,
        1 - x,
        i / 2,
        torch.div(i, 2, rounding_mode="floor"),
        i % 3,
        (i > 0) + True,
        x.masked_fill(i < 0, -torch.inf),
        torch.where(i == 0, 1.0, x).to(torch.float64),
        x.sign() * x.shape[0] / (x.shape[0] + 1),
        x.to(torch.bfloat16),
        x,
    )


@case(lambda n: (torch.randn(n, 3),))
def creation(x):
    n = x.shape[0]
    return (
        torch.arange(n // 2 + 1),
        torch.full((n, 2), n, dtype=torch.int32),
        torch.ones_like(x, dtype=torch.bool),
        x.new_zeros(2 * n),
        torch.tensor([True, False, True]) & (x > 0),
        torch.arange(20, dtype=torch.uint8) + torch.tensor(list(range(20)), dtype=torch.uint8),
    )


@case(lambda n: (torch.randn(n, 3, 5),))
def reductions(x):
    return (
        x.amax((0, 2)),
        x.amin(-1, keepdim=True),
        x.argmax(),
        x.argmin(1),
        (x > 1).any(-1),
        (x > -1).all(1),
        x.mean(0),
        *torch.var_mean(x, (0, 1)),
        x.std(-1),
        x.softmax(1),
        x.log_softmax(-1),
        x.cumsum(1),
    )


@case(lambda n: (torch.randn(n, 4, 5), torch.tensor([3, -4]), torch.tensor([[1], [-1]])))
def indexing(x, i, j):
    written, added, masked = x.clone(), x.clone(), x.clone()
    written[:, i] = x[:, :2] * 2
    written[:, 1] = 7
    masked[x > 0] = 0.5
    added = aten.index_put(added, [None, None, i], torch.ones(2), True)
    return x[:, i], x[:, i, j], x[i % 2, :, j], written, added, masked, x.as_strided((3, 2), (2, 7), 1)


@case(lambda n: (torch.randn(n, 4, 8, 8), torch.randn(6, 2, 3, 3), torch.rand(6)))
def convolution(x, w, b):
    y = F.conv2d(x, w, b, stride=2, padding=1, groups=2)
    normed = F.batch_norm(y, b, b + 1, b, b)
    return F.max_pool2d(normed, 2), F.adaptive_avg_pool2d(y, 1), F.layer_norm(y, (4,)), F.avg_pool2d(x, 2)


@case(lambda n: (torch.randn(n, 4, 3, 8), torch.randn(n, 2, 3, 8), torch.randn(5, 8)))
def attention(q, k, w):
    hidden_row = torch.tensor([[False] * 3, [True] * 3, [True, False, True]])
    causal = F.scaled_dot_product_attention(q, k, k * 2, is_causal=True, enable_gqa=True)
    return F.linear(causal, w), F.scaled_dot_product_attention(k, k, k, hidden_row, scale=0.5)


@case(lambda n: (torch.randn(n, 4), torch.randn(n, 4)))
def activation_gradients(grad, x):
    return (
        aten.silu_backward(grad, x),
        aten.mish_backward(grad, x),
        aten.gelu_backward(grad, x),
        aten.hardswish_backward(grad, x),
        aten.tanh_backward(grad, x),
        aten.threshold_backward(grad, x, 0),
    )


@case(lambda n: (torch.randn(n, 3), torch.tensor(n % 2 == 0)))
def branches(x, flag):
    return torch.cond(flag, lambda x: x.sin() * x.shape[0], lambda x: x.cos(), (x,))


@case(lambda n: (torch.randn(n, 3), torch.tensor(n % 4)))
def loop(x, count):
    return torch.while_loop(lambda i, y: i < count, lambda i, y: (i + 1, y * 2 + x), (torch.tensor(0), x.clone()))


@case(lambda n: (torch.randn(n, 3), torch.tensor(2)))
def items(x, i):
    return x * (x.max().item() + 1) + i.item()
