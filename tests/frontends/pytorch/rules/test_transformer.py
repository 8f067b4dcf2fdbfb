"""The fused kernels that `torch.compile` sees where PyTorch's own attention modules run in inference."""

import pytest
import torch
from torch import nn

import torchlower
from tests.helpers import assert_matches

ENGINE = "interpreter"
PADDING = torch.tensor([[False, True, False, False], [False, False, True, True]])
CAUSAL = torch.ones(4, 4, dtype=torch.bool).triu(1)


@torch.no_grad()
@pytest.mark.parametrize(
    "masks, options",
    [((), {}), ((None, PADDING), {"activation": "gelu"}), ((CAUSAL, PADDING), {"norm_first": True})],
)
def test_encoder(masks, options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)
    model, x = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval(), torch.randn(2, 4, 8)
    assert_matches(torch.compile(model, backend="torchlower", options={"engine": ENGINE})(x, *masks), model(x, *masks))


@pytest.mark.parametrize("mask, kind, average", [(PADDING, 1, True), (CAUSAL, 0, False)])
def test_attention_gives_its_weights(mask, kind, average):
    weights = [weight.detach() for weight in nn.MultiheadAttention(8, 2).parameters()]

    def attend(x):
        return torch._native_multi_head_attention(x, x, x, 8, 2, *weights, mask, True, average, kind)

    x = torch.randn(2, 4, 8)
    assert_matches(torchlower.compile(attend, x, engine=ENGINE)(x), attend(x))
