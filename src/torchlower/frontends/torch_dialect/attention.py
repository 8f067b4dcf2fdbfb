"""Attention and its gradient as products and reductions. PyTorch's own decomposition loses the log-sum-exp."""

import math
from typing import Any

import torch
from torch import Tensor

from torchlower.frontends.torch_dialect.decompositions import aten, decomposes, widened


def _repeat_heads(x: Tensor, q: Tensor) -> Tensor:
    if min(x.ndim, q.ndim) < 3 or q.shape[-3] == x.shape[-3] or q.shape[-3] == 1:
        return x
    *lead, heads, length, width = x.shape
    return x.unsqueeze(-3).expand(*lead, heads, q.shape[-3] // heads, length, width).flatten(-4, -3)


def _factor(q: Tensor, scale: float | None) -> Any:
    return 1 / torch.sym_sqrt(torch.sym_float(q.shape[-1])) if scale is None else scale


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    scores = widened(q) @ widened(_repeat_heads(k, q)).mT * _factor(q, scale)
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype is torch.bool else scores + mask
    if causal:
        rows, columns = (torch.arange(size, device=q.device) for size in scores.shape[-2:])
        scores = torch.where(columns <= rows[:, None], scores, -math.inf)
    return scores


@decomposes(aten._scaled_dot_product_flash_attention_for_cpu.default)
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """A query that may see no key gives zeros, as in eager."""
    scores = _scores(q, k, attn_mask, causal, scale)
    largest = scores.amax(-1, keepdim=True)
    shift = torch.where(largest == -math.inf, 0.0, largest)
    weights = (scores - shift).exp()
    total = weights.sum(-1, keepdim=True)
    total = torch.where(total == 0, 1.0, total)
    weights = torch.dropout(weights, dropout, train=True) if dropout else weights
    return (weights @ widened(_repeat_heads(v, q)) / total).to(q.dtype), (shift + total.log()).squeeze(-1)


@decomposes(aten.scaled_dot_product_attention.default)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    return flash_attention(q, k, v, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


@decomposes(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def flash_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    log_total: Tensor,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    def summed_over_repeats(gradient: Tensor, x: Tensor) -> Tensor:
        return gradient.unflatten(-3, (x.shape[-3], q.shape[-3] // x.shape[-3])).sum(-3).to(x.dtype)

    grad = widened(grad)
    weights = (_scores(q, k, attn_mask, causal, scale) - log_total.unsqueeze(-1)).exp()
    weight_grads = grad @ widened(_repeat_heads(v, q)).mT
    score_grads = weights * (weight_grads - (grad * output).sum(-1, keepdim=True)) * _factor(q, scale)
    q_grad = (score_grads @ widened(_repeat_heads(k, q))).to(q.dtype)
    return q_grad, summed_over_repeats(score_grads.mT @ widened(q), k), summed_over_repeats(weights.mT @ grad, v)
