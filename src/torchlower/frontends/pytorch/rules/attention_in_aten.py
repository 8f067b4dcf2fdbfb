"""The IR's formula for attention, on PyTorch's tensors. PyTorch's own decomposition loses the log-sum-exp."""

import math
import types
from collections.abc import Sequence

import torch
from torch import Tensor

from torchlower.frontends.pytorch.rules.core_decompositions import widened
from torchlower.frontends.pytorch.rules.registry import aten, decomposition
from torchlower.ir.composites.attention import Formula


def _formula(q: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Formula:
    def iota(shape: Sequence[int], axis: int) -> Tensor:
        return torch.arange(shape[axis], device=q.device).unsqueeze(1 - axis)

    library = types.SimpleNamespace(
        **{name: getattr(torch, name) for name in ("where", "eq", "exp", "log", "reshape", "flatten", "unflatten")},
        reduce_max=torch.amax,
        reduce_sum=torch.sum,
        swap_axes=torch.transpose,
        broadcast_to=Tensor.expand,
        iota=iota,
    )
    factor = 1 / torch.sym_sqrt(torch.sym_float(q.shape[-1])) if scale is None else scale
    bias = torch.where(mask, 0.0, -math.inf) if mask is not None and mask.dtype is torch.bool else mask
    return Formula(library, factor, bias, causal)


@decomposition(aten._scaled_dot_product_flash_attention_for_cpu.default)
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
    drop = (lambda weights: torch.dropout(weights, dropout, train=True)) if dropout else None
    output, log_total = _formula(q, attn_mask, causal, scale).forward(widened(q), widened(k), widened(v), drop)
    return output.to(q.dtype), log_total


@decomposition(aten.scaled_dot_product_attention.default)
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


@decomposition(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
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
    grads = _formula(q, attn_mask, causal, scale).backward(*map(widened, (grad, q, k, v, log_total)))
    return grads[0].to(q.dtype), grads[1].to(k.dtype), grads[2].to(v.dtype)
