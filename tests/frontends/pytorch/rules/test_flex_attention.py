"""`flex_attention`, which OpInfo does not cover."""

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import torchlower
from tests.helpers import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("bias", torch.randn(4, 6))
        self.mask = create_block_mask(lambda b, h, query, key: query > key, None, None, 5, 6, device="cpu")

    def forward(self, q, k, v):
        def biased(score, b, h, query, key):
            return torch.tanh(score) + self.bias[h][key] * (query - key) + b

        output, extras = flex_attention(q, k, v, biased, self.mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return output, extras.lse


def test_scores_are_changed_and_masked():
    model, args = Attention(), (torch.randn(2, 4, 5, 8), torch.randn(2, 2, 6, 8), torch.randn(2, 2, 6, 3))
    assert_matches(torchlower.compile(model, args)(*args), model(*args))
