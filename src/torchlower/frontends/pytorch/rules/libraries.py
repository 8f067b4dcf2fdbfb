"""Custom operators of widely used libraries. They are registered by name, since the library may not be imported."""

import torch

from torchlower.frontends.pytorch.rules.registry import decomposition


def _group_membership(rows: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """[groups, rows, 1]: whether each row lies in each of the consecutive groups that stop at `ends`."""
    positions = torch.arange(rows.shape[0], device=rows.device)
    starts = torch.nn.functional.pad(ends, (1, -1))
    return ((starts[:, None] <= positions) & (positions < ends[:, None]))[..., None]


@decomposition("transformers::grouped_mm_fallback")
def grouped_product(rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Every expert sees every row, so that no size depends on the routing."""
    products = torch.bmm(rows.expand(weights.shape[0], -1, -1), weights)
    return torch.where(_group_membership(rows, ends), products, 0).sum(0)


@decomposition("transformers::grouped_mm_fallback_backward")
def grouped_product_backward(
    rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor, grad: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    inside = _group_membership(rows, ends)
    weight_grads = torch.bmm(torch.where(inside, rows, 0).mT, torch.where(inside, grad, 0))
    return grouped_product(grad, weights.mT, ends), weight_grads
