"""Every 8-bit float type, by its bits."""

import pytest
import torch

import torchlower
from tests.helpers import slow

TYPES = [getattr(torch, f"float8_{name}") for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
EDGES = [
    0,
    -0.0,
    0.3,
    -1.7,
    1.5,
    3,
    247,
    248,
    464,
    465,
    61439,
    61440,
    3e38,
    2**-11,
    0.0155,
    -0.0076,
    5.9e-5,
    2.9e-5,
    torch.inf,
    -torch.inf,
    torch.nan,
]


@pytest.mark.parametrize("engine", ["interpreter", "xla", *slow("iree")])
def test_conversions_are_exact(engine):
    def convert(x, *narrow):
        return [x.to(dtype) for dtype in TYPES], [y.float() for y in narrow], [x.to(dtype).float() for dtype in TYPES]

    args = torch.tensor(EDGES), *(torch.arange(1, 256, dtype=torch.uint8).view(dtype) for dtype in TYPES)
    for ours, theirs in zip(torchlower.compile(convert, args, engine=engine)(*args), convert(*args), strict=True):
        assert [x.dtype for x in ours] == [x.dtype for x in theirs]
        torch.testing.assert_close(
            [x.float() for x in ours], [x.float() for x in theirs], rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("dtype, name", [(TYPES[1], "f8E4M3FNUZ"), (TYPES[3], "f8E5M2FNUZ"), (TYPES[4], "f8E8M0FNU")])
def test_weights_of_the_rarer_types(dtype, name):
    weight, x = (torch.rand(40) + 1).to(dtype), torch.randn(40)

    def scale(x):
        return x * weight.float(), weight[1:], x.abs().to(dtype)

    for target in ("stablehlo", "linalg", "torch"):
        assert name in str(torchlower.lower(scale, x, target=target))
    ours = torchlower.lower(scale, x).compile()(x)
    torch.testing.assert_close([y.float() for y in ours], [y.float() for y in scale(x)], rtol=0, atol=0)
    with pytest.raises(torchlower.LoweringError, match="TOSA has no"):
        torchlower.lower(scale, x, target="tosa")
