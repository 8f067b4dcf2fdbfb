"""Operators whose form in the Torch dialect is not PyTorch's own."""

import pytest
import torch

import torchlower
from torchlower import fx


def test_sign_bit_gives_bools():
    def signs(x):
        return x.signbit(), x.half().signbit(), x.int().signbit()

    x = torch.tensor([2.5, -3.0, -0.0, 0.0, -torch.inf])
    torch.testing.assert_close(torchlower.lower(signs, x, target="torch").compile()(x), signs(x))


@torch.library.custom_op("dialect_tests::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return total.add_(x).sum()


accumulate.register_fake(lambda total, x: total.new_empty(()))


@pytest.mark.parametrize("output_type", ["raw", "torch"])
def test_custom_operator_gives_what_it_writes_after_its_results(output_type):
    def program(x):
        total = x * 2
        return accumulate(total, x), total

    text = str(fx.export_and_import(program, torch.ones(3), output_type=output_type))
    (call,) = (line for line in text.splitlines() if "dialect_tests.accumulate" in line)
    assert call.endswith("-> (!torch.vtensor<[],f32>, !torch.vtensor<[3],f32>)")
