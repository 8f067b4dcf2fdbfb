"""Sums of terms that are all the same, which IREE would take only once."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

import torchlower
from tests.helpers import assert_matches, text_runner


class UniformTerms(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("many", torch.ones(5000))

    def forward(self, x, n):
        ones, rows = torch.ones_like(x), x.shape[0]
        return (
            [ones.sum(), ones.long().sum(), ones.sum(0), ones.sum(1), (ones * 2).prod(), ones[:, :2].sum(1)],
            [ones @ ones.T, ones[0] @ ones[1], functional.conv1d(ones[:, None], torch.ones(1, 1, 3))],
            [functional.avg_pool1d(ones, 2), functional.avg_pool1d(torch.ones(2, 4000), 4), self.many.sum()],
            [x[0, 0].expand_as(x).sum(), torch.full((4,), rows).sum(), self.many[n].sum()],
            [(n * 0 + 1).sum(), (n == n).sum(), (n - n + 2).prod(), (n.byte() >= 0).sum(), (n.byte() < 255.5).sum()],
            [(torch.arange(rows) >= 0).sum(), torch.where(x > 0, 2.0, 2.0).sum(), (x**0).sum(), ones.half().sum(1)],
        )


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_on_linalg(dynamic):
    model, args = UniformTerms(), (torch.randn(3, 4), torch.arange(6))
    shapes = ({0: Dim("rows")}, None) if dynamic else None
    run = text_runner(torchlower.lower(model, args, target="linalg", dynamic_shapes=shapes))
    assert_matches(run(*args), [result for line in model(*args) for result in line])


def test_sums_of_inputs_have_no_guard():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
    assert "arith.andi" not in str(torchlower.lower(layer, torch.randn(3, 2, 8), target="linalg"))
