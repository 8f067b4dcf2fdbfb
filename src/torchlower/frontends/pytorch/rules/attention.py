"""Scaled dot-product attention and its gradient. A query that may see no key gives zeros, as in eager."""

import math
from typing import Any

from torchlower.frontends.pytorch.rules.caches import before_repeat
from torchlower.frontends.pytorch.rules.random import keep_scaled
from torchlower.frontends.pytorch.rules.registry import aten, rule
from torchlower.ir import Size, Value, ops


def repeat_heads(x: Value, q: Value) -> Value:
    """Keys or values with one head for each of the query's."""
    if min(x.rank, q.rank) < 3 or x.shape[-3] in (1, q.shape[-3]) or q.shape[-3] == 1:
        return x
    *lead, heads, length, width = x.shape
    return ops.flatten(
        ops.broadcast_to(x[..., None, :, :], (*lead, heads, q.shape[-3] // heads, length, width)), -4, -3
    )


def _per_head(a: Value, b: Value) -> Value:
    """`a @ b`, where a head of `b` may serve a group of `a`'s. The group becomes rows, so `b` is not repeated."""
    if a.rank != b.rank or a.rank < 3 or a.shape[:-3] != b.shape[:-3] or a.shape[-3] in (1, b.shape[-3]):
        return a @ repeat_heads(b, a)
    rows = a.shape[-3] // b.shape[-3] * a.shape[-2]
    return ops.reshape(ops.reshape(a, (*b.shape[:-2], rows, a.shape[-1])) @ b, (*a.shape[:-1], b.shape[-1]))


def _sum_repeats(grad: Value, heads: Size) -> Value:
    return ops.reduce_sum(ops.unflatten(grad, -3, (heads, grad.shape[-3] // heads)), -3)


def _factor(q: Value, scale: Any) -> Value:
    dtype = q.dtype.compute
    return ops.rsqrt(ops.convert(q.shape[-1], dtype)) if scale is None else ops.convert(scale, dtype)


def _scores(q: Value, k: Value, mask: Value | None, causal: bool, scale: Any) -> Value:
    scores = _per_head(q, ops.swap_axes(k, -1, -2)) * _factor(q, scale)
    if mask is not None:
        scores = scores + (ops.where(mask, 0.0, -math.inf) if mask.dtype.is_bool else mask)
    if causal:
        scores = ops.where(ops.iota(scores.shape[-2:], 1) <= ops.iota(scores.shape[-2:], 0), scores, -math.inf)
    return scores


def _attend(scores: Value, q: Value, v: Value, dropout: float) -> tuple[Value, Value]:
    """The output, and the log of the softmax's denominator."""
    largest = ops.reduce_max(scores, -1, keepdim=True)
    shift = ops.where(ops.eq(largest, -math.inf), 0, largest)
    weights = ops.exp(scores - shift)
    total = ops.reduce_sum(weights, -1, keepdim=True)
    total = ops.where(ops.eq(total, 0), 1, total)
    kept = keep_scaled(weights, dropout)[0] if dropout else weights
    return _per_head(kept, v) / total, (shift + ops.log(total))[..., 0]


@rule(aten.scaled_dot_product_attention, widen=True)
def attention(
    q: Value, k: Value, v: Value, mask: Value | None, dropout: float, causal: bool, *, scale: Any, enable_gqa: bool
) -> Value:
    def expansion(q: Value, k: Value, v: Value, mask: Value | None = None) -> Value:
        return _attend(_scores(q, k, mask, causal, scale), q, v, dropout)[0]

    if q.rank == k.rank == v.rank == 4 and q.shape[1] == k.shape[1] == v.shape[1]:
        unrepeated = before_repeat(k), before_repeat(v)
        k, v = unrepeated if unrepeated[0].shape[1] == unrepeated[1].shape[1] else (k, v)
    operands = [q, k, v] if mask is None else [q, k, v, mask]
    if dropout or isinstance(scale, Value):
        return expansion(*operands)
    return ops.composite("attention", expansion, operands, causal=causal, scale=scale)


@rule(aten._scaled_dot_product_flash_attention_for_cpu, widen=True)
def flash_attention(
    q: Value, k: Value, v: Value, dropout: float, causal: bool, *, attn_mask: Value | None, scale: Any
) -> tuple[Value, Value]:
    return _attend(_scores(q, k, attn_mask, causal, scale), q, v, dropout)


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward, widen=True)
def flash_attention_backward(
    grad: Value,
    q: Value,
    k: Value,
    v: Value,
    output: Value,
    log_total: Value,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Value | None,
    scale: Any,
) -> tuple[Value, Value, Value]:
    weights = ops.exp(_scores(q, k, attn_mask, causal, scale) - log_total[..., None])
    weight_grads = grad @ ops.swap_axes(repeat_heads(v, q), -1, -2)
    # This equals the sum of `grad * output`, but cancels exactly where one key has all the weight.
    mean, total = (ops.reduce_sum(x, -1, keepdim=True) for x in (weights * weight_grads, weights))
    score_grads = weights * (weight_grads - mean / ops.where(total > 0, total, 1)) * _factor(q, scale)
    k_grad = _sum_repeats(ops.swap_axes(score_grads, -1, -2) @ q, k.shape[-3])
    v_grad = _sum_repeats(ops.swap_axes(weights, -1, -2) @ grad, v.shape[-3])
    return score_grads @ repeat_heads(k, q), k_grad, v_grad
