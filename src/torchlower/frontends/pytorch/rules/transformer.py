"""The fused kernels that PyTorch's attention and encoder modules run in inference."""

import math
from typing import Any

from torch import Tensor
from torch.nn import functional

from torchlower.frontends.pytorch.rules.registry import aten, decomposition

_PADDING_MASK = 1


@decomposition(aten._native_multi_head_attention.default)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    """The kernel hides every position at which the mask is not zero, and gives NaN to a query that sees none."""
    sources = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*source).unflatten(-1, (heads, -1)).transpose(1, 2) for source in sources)
    scores = (q / math.sqrt(width // heads)) @ k.mT
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _PADDING_MASK and mask.ndim == 2 else mask
        scores = scores.masked_fill(hidden != 0, -math.inf)
    weights = scores.softmax(-1)
    output = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return output, None if not need_weights else weights.mean(1) if average_attn_weights else weights


@decomposition(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    in_weight, in_bias, out_weight, out_bias, use_gelu, norm_first, eps = rest[:7]
    norms, feeds, (mask, kind, *_) = rest[7:11], rest[11:15], (*rest[15:], None, None)

    def attend(x: Tensor) -> Tensor:
        return multi_head_attention(
            x, x, x, width, heads, in_weight, in_bias, out_weight, out_bias, mask, False, False, kind
        )[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *feeds[:2])
        return functional.linear(functional.gelu(hidden) if use_gelu else hidden.relu(), *feeds[2:])

    for block, norm in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], *norm, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], *norm, eps)
    return x
