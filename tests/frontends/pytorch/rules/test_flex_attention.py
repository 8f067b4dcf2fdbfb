"""`flex_attention`, which OpInfo does not cover."""

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import torchlower
from tests.helpers import assert_matches, slow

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


def test_the_torch_dialect_gets_it_in_parts():
    model, args = Attention(), (torch.randn(2, 4, 5, 8), torch.randn(2, 2, 6, 8), torch.randn(2, 2, 6, 3))
    module = torchlower.lower(model, args, target="torch")
    assert "torch.operator" not in str(torchlower.lower(model, args, target="raw"))
    assert "torch.operator" not in str(module)
    assert_matches(module.compile(engine="iree")(*args), model(*args))


@pytest.mark.parametrize("route", ["compile", *slow("torch.compile", "torch")])
def test_it_needs_no_block_mask(route):
    def attend(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, query, key: score - (query - key).abs()) + flex_attention(
            k, q, v
        )

    args = tuple(torch.randn(3, 1, 2, 5, 8))
    if route == "torch.compile":
        run = torch.compile(attend, backend="torchlower", options={"engine": "interpreter"})
    else:
        run = (
            torchlower.compile(attend, args, engine="interpreter")
            if route == "compile"
            else torchlower.lower(attend, args, target=route).compile()
        )
    assert_matches(run(*args), attend(*args))
