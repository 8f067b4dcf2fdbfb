"""Fake kernels that PyTorch lacks. Without them a trace runs the operator on the GPU, and so needs static sizes."""

from collections.abc import Callable
from typing import Any

import torch


def _gru_cell_backward(grad: torch.Tensor, workspace: torch.Tensor, has_bias: bool) -> tuple[Any, ...]:
    rows, width = grad.shape
    shapes = [(rows, 3 * width), (rows, 3 * width), (rows, width)]
    return *map(grad.new_empty, shapes), *(grad.new_empty(3 * width) if has_bias else None for _ in range(2))


_FAKES: dict[str, Callable[..., Any]] = {
    "_thnn_fused_gru_cell": lambda a, b, h, *_: (h.new_empty(h.shape), h.new_empty(h.shape[0], 5 * h.shape[1])),
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "cudnn_grid_sampler": lambda x, grid: x.new_empty(*x.shape[:2], *grid.shape[1:3]),
    "cudnn_grid_sampler_backward": lambda x, grid, _: (x.new_empty(x.shape), grid.new_empty(grid.shape)),
    "cudnn_affine_grid_generator": lambda theta, count, _, height, width: theta.new_empty(count, height, width, 2),
    "cudnn_affine_grid_generator_backward": lambda grad, count, *_: grad.new_empty(count, 2, 3),
}

_LIBRARY = torch.library.Library("aten", "IMPL")
for _name, _fake in _FAKES.items():
    if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{_name}", "Meta"):
        _LIBRARY.impl(_name, _fake, "Meta")
