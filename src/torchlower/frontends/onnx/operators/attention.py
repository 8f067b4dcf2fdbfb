"""Attention and rotary embeddings: ONNX's own, and the fused ones of ONNX Runtime."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from onnx import TensorProto

from torchlower.errors import UnsupportedError
from torchlower.frontends.onnx.operators.quantization import multiply_to_floats
from torchlower.frontends.onnx.registry import MICROSOFT, operator
from torchlower.frontends.onnx.tracing import ops
from torchlower.frontends.onnx.tracing.tensor import (
    Operand,
    Tensor,
    cast,
    common_size,
    constant,
    expand,
)
from torchlower.frontends.onnx.tracing.values import (
    read_size,
    size_in,
    static,
)
from torchlower.ir import Size, sizes
from torchlower.ir.ops import replaced


def _heads(x: Tensor, count: int) -> Tensor:
    """From `[batch, length, heads * width]` to `[batch, heads, length, width]`, unless it is that already."""
    return ops.move_axis(ops.unflatten(x, 2, (count, -1)), 2, 1) if x.rank == 3 else x


def _merged(x: Tensor) -> Tensor:
    return ops.flatten(ops.move_axis(x, 1, 2), 2)


def _after(past: Tensor | None, x: Tensor) -> Tensor:
    return ops.cat([past, x], 2) if past else x


def _causal(queries: Size, keys: Size, past: Operand) -> Tensor:
    return ops.arange(keys) <= ops.unsqueeze(ops.arange(queries), 1) + past


def _combined(dtype: torch.dtype, *masks: Tensor | None) -> Tensor | None:
    """Each is true where a key is seen, or is added to the scores."""
    given = [mask for mask in masks if mask]
    if all(mask.dtype is torch.bool for mask in given):
        return functools.reduce(Tensor.__and__, given) if given else None
    return functools.reduce(Tensor.__add__, (_as_bias(mask, dtype) for mask in given))


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return ops.where(mask, constant(0, dtype), -math.inf) if mask.dtype is torch.bool else cast(mask, dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None, past: Size | None, *masks: Tensor | None) -> Tensor:
    """It is causal if `past`, the number of keys before the first query, is given."""
    if past == 0 and not any(masks):
        return ops.attention(q, k, v, None, scale or None, causal=True)
    causal = None if past is None else _causal(q.shape[2], k.shape[2], past)
    return ops.attention(q, k, v, _combined(q.dtype, causal, *masks), scale or None)


@operator("Attention", since=23)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    outputs: list[bool],
) -> Any:
    if softcap or any(outputs[3:]) or scale == 0 or softmax_precision == TensorProto.DOUBLE:
        return NotImplemented
    k, v = _after(past_key, _heads(k, kv_num_heads)), _after(past_value, _heads(v, kv_num_heads))
    if mask and sizes.is_static(missing := k.shape[2] - mask.shape[-1]):
        mask = ops.pad(mask, [(0, missing)], ops.lowest(mask.dtype))
    unpadded = key_counts and ops.arange(k.shape[2]) < ops.along(key_counts, 0, 4)
    past = (past_key.shape[2] if past_key else 0) if is_causal else None
    y = _attend(_heads(q, q_num_heads), k, cast(v, q.dtype), scale, past, mask, unpadded)
    return _merged(y) if q.rank == 3 else y, k, v


def _rotated(x: Tensor, cosines: Tensor, sines: Tensor, interleaved: int) -> Tensor:
    """`x` has its heads apart, and the angles are `[batch, length, pairs]`. Features beyond those pairs stay."""
    cosines, sines = (ops.unsqueeze(cast(each, x.dtype), 1) for each in (cosines, sines))
    width, pair_axis = 2 * cosines.shape[-1], -1 if interleaved else -2
    pairs = ops.unflatten(ops.narrow(x, 3, 0, width), 3, (-1, 2) if interleaved else (2, -1))
    a, b = (ops.select(pairs, pair_axis, part) for part in (0, 1))
    turned = ops.flatten(ops.stack([a * cosines - b * sines, a * sines + b * cosines], pair_axis), 3)
    return ops.cat([turned, ops.cut(x, 3, width, None)], 3)


@operator("RotaryEmbedding", since=23)
def rotate(
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _heads(x, num_heads)
    pairs = sizes.floor_div(rotary_embedding_dim or heads.shape[3], 2)
    cosines, sines = (
        ops.narrow(ops.take(table, 0, positions) if positions else table, -1, 0, pairs) for table in (cosines, sines)
    )
    y = _rotated(heads, cosines, sines, interleaved)
    return _merged(y) if x.rank == 3 else y


@operator("RotaryEmbedding", domain=MICROSOFT)
def rotate_from(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    num_heads: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
    **others: int,
) -> Tensor:
    """A lone position is that of the first token."""
    if scale != 1 or is_packed_batching:
        return NotImplemented
    if positions.rank < 2:
        positions = ops.reshape(positions, (1, 1)) + ops.arange(x.shape[-2])
    num_heads = num_heads or sizes.floor_div(x.shape[-1], 2 * cosines.shape[1])
    return rotate(x, cosines, sines, positions, num_heads=num_heads, **others)


def _padding_bias(mask: Tensor | None, q: Tensor, keys: Size, fill: float) -> Tensor | None:
    """A mask is a length for each sequence, those and then the starts, or has a 0 for each key that is hidden."""
    if mask is None:
        return None
    if mask.rank == 1:
        is_paired = sizes.equal(mask.numel, 2 * q.shape[0])
        ends, *starts = (
            ops.along(part, 0, 4) for part in ops.chunks(cast(mask, torch.int64), 0, 2 if is_paired else 1)
        )
        ends = expand(ends, (common_size(ends.shape[0], q.shape[0]), 1, 1, 1))
        seen = (ops.arange(keys) < ends) & (ops.arange(keys) >= (starts[0] if starts else 0))
    elif mask.rank < 4:
        seen = ops.unsqueeze(mask, *range(1, 5 - mask.rank)) > 0
    else:
        raise UnsupportedError("a mask of four dimensions is not supported")
    return ops.where(seen, constant(0, q.dtype), fill)


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
) -> tuple[Tensor, Tensor, Tensor]:
    if k is None or v is None:  # they are packed, as `[batch, length, heads, parts, width]`
        packed = k or q
        *first, k, v = (ops.flatten(ops.select(packed, 3, part), 2) for part in range(static(packed.shape[3])))
        q = first[0] if first else q
    if bias:
        q_bias, k_bias, v_bias = ops.split(bias, 0, [q.shape[2], q.shape[2], bias.numel - 2 * q.shape[2]])
        q, k, v = (q + q_bias, k + k_bias, v + v_bias) if k.rank == 3 else (q + q_bias, k, v)
    q, k, v = _heads(q, num_heads), _after(past_key, _heads(k, num_heads)), _after(past_value, _heads(v, num_heads))
    past = (past_key.shape[2] if past_key else 0) if unidirectional else None
    y = _attend(q, k, v, scale, past, _padding_bias(mask, q, k.shape[2], mask_filter_value), attention_bias)
    return _merged(y), k, v


def _self_attention(
    projected: Tensor, mask: Any, past: Any, attention_bias: Any, *, qkv_hidden_sizes: Sequence[int] = (), **others: Any
) -> tuple[Tensor, ...]:
    if others.pop("do_rotary", 0) | others.pop("past_present_share_buffer", 0) | others.pop("rotary_embedding_dim", 0):
        raise UnsupportedError("do_rotary and past_present_share_buffer are not supported")
    q, k, v = ops.split(projected, 2, qkv_hidden_sizes) if qkv_hidden_sizes else ops.chunks(projected, 2, 3)
    cache = [ops.select(past, 0, part) for part in (0, 1)] if past else []
    y, k, v = multi_head_attention(q, k, v, None, mask, attention_bias, *cache, **others)
    return (y, ops.stack([k, v], 0)) if k.shape == v.shape else (y,)


@operator("Attention", domain=MICROSOFT)
def projected_attention(
    x: Tensor,
    weights: Tensor,
    bias: Any = None,
    mask: Any = None,
    past: Any = None,
    attention_bias: Any = None,
    **others: Any,
) -> tuple[Tensor, ...]:
    projected = ops.matmul(x, weights)
    return _self_attention(projected + bias if bias else projected, mask, past, attention_bias, **others)


@operator("QAttention", domain=MICROSOFT)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Any = None,
    x_zero_point: Any = None,
    weight_zero_point: Any = None,
    past: Any = None,
    **others: Any,
) -> tuple[Tensor, ...]:
    projected = multiply_to_floats(x, weights, x_scale, weight_scale, x_zero_point, weight_zero_point, bias)
    return _self_attention(projected, mask, past, None, **others)


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    softcap: float = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
) -> Any:
    """Each sequence has its own length, and its new keys are written into the cache after its old ones."""
    if smooth_softmax > 0 or qk_output:
        return NotImplemented
    if k is None or v is None:
        q, k, v = ops.split(_heads(q, num_heads + 2 * kv_num_heads), 1, [num_heads, kv_num_heads, kv_num_heads])
    q, k, v = _heads(q, num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    (batch, _, length, _), cached = q.shape, past_key.shape[2] if past_key else 0
    total = size_in(total_length) if total_length.known is not None else read_size(ops.reshape(total_length, ()))
    room, ends = sizes.maximum(total, cached), ops.reshape(cast(last_positions, torch.int64), (batch, 1)) + 1
    positions = ops.maximum(ends - length, 0) + ops.arange(length)
    if do_rotary:
        if cosines is None or sines is None:
            raise UnsupportedError("do_rotary needs the tables of cosines and sines")
        settings = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * cosines.shape[1]}
        q, k = (rotate(x, cosines, sines, position_ids or positions, **settings) for x in (q, k))
    k, v = _written(past_key, k, positions, room), _written(past_value, v, positions, room)
    keys, own = ops.arange(room), ops.unsqueeze(positions, 1, 3)
    seen = (keys <= own) & (keys > own - local_window_size) if local_window_size > 0 else keys <= own
    mask = _combined(q.dtype, seen, attention_bias and ops.pad(attention_bias, [(0, room - attention_bias.shape[3])]))
    y = _capped(q, k, v, mask, scale, softcap) if softcap else ops.attention(q, k, v, mask, scale or None)
    return _merged(y), k, v


def _written(past: Tensor | None, x: Tensor, positions: Tensor, room: Size) -> Tensor:
    """The cache with `x` at `positions`, which follow one another, and zeros after."""
    offsets = ops.unsqueeze(ops.arange(room) - ops.narrow(positions, 1, 0, 1), 1, 3)
    shape = replaced(x.shape, 2, room)
    new = ops.where(offsets < x.shape[2], ops.gather(x, 2, expand(ops.clamp(offsets, 0, x.shape[2] - 1), shape)), 0)
    return ops.where(offsets < 0, ops.pad(past, [(0, room - past.shape[2]), (0, 0)]), new) if past else new


def _capped(q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float, cap: float) -> Tensor:
    groups, factor = (k.shape[1], -1), (scale or static(q.shape[3]) ** -0.5) / cap
    scores = ops.flatten(ops.matmul(ops.unflatten(q, 1, groups), ops.unsqueeze(ops.transposed(k), 2)), 1, 3)
    weights = ops.softmax(ops.tanh(scores * factor) * cap + _as_bias(mask, q.dtype), -1)
    return ops.flatten(ops.matmul(ops.unflatten(weights, 1, groups), ops.unsqueeze(v, 2)), 1, 3)
