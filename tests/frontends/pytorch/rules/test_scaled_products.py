"""8-bit and 4-bit floats with scales. Eager has no kernel for blocks on a CPU, so torchao's reading is the truth."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import ScalingType, SwizzleType
from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig
from torchao.prototype.mx_formats.kernels import f4_unpacked_to_f32, unpack_uint4
from torchao.prototype.mx_formats.utils import to_blocked
from torchao.quantization import Float8WeightOnlyConfig, quantize_

import torchlower
from tests.helpers import assert_matches

F8, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
SUMS = "a product sums terms of both signs"


@pytest.mark.parametrize(
    "shapes, recipe", [([(), ()], ScalingType.TensorWise), ([(16, 1), (1, 32)], ScalingType.RowWise)]
)
def test_fp8_is_multiplied_as_it_is(shapes, recipe):
    def products(a, b, s, t):
        old = torch._scaled_mm(a, b.t(), s, t, out_dtype=torch.float32)
        return old, functional.scaled_mm(a.flip(0), b.t(), s, recipe, t, recipe, output_dtype=torch.float32)

    args = torch.randn(16, 48).to(F8), torch.randn(32, 48).to(F8), *map(torch.rand, shapes)
    truth = products(*args)
    module = torchlower.lower(products, args)
    assert len(re.findall(r"dot_general.*f8E4M3FN>, .*f8E4M3FN>\) -> .*f32>", str(module))) == 2
    assert re.search(
        r"linalg.matmul.*f8E4M3FN>\) outs", str(torchlower.lower(products, args, target="linalg", plain=True))
    )
    for compiled in (module.compile(), torchlower.compile(products, args)):
        assert_matches(compiled(*args), truth, cancels=SUMS)


def operand(rows, dtype, scale_dtype, block):
    """Its elements, its scales as a GPU takes them, and its numbers."""
    bits = torch.randint(256, (rows, 48), dtype=torch.uint8)
    elements = bits.view(FP4) if dtype is FP4 else torch.randn(rows, 96).to(dtype)
    numbers = f4_unpacked_to_f32(unpack_uint4(bits)) if dtype is FP4 else elements.float()
    scales = (4 * torch.rand(rows, 96 // block) + 0.2).to(scale_dtype)
    blocked = to_blocked(scales.view(torch.uint8)).view(scale_dtype)
    return elements, blocked, numbers * scales.float().repeat_interleave(block, 1)


@pytest.mark.parametrize("route", [{}, {"target": "stablehlo"}, {"target": "linalg"}], ids=str)
@pytest.mark.parametrize("dtype, scale_dtype, block", [(F8, E8M0, 32), (FP4, E8M0, 32), (FP4, F8, 16)], ids=str)
def test_scales_for_blocks(dtype, scale_dtype, block, route):
    recipe, swizzle = getattr(ScalingType, f"BlockWise1x{block}"), SwizzleType.SWIZZLE_32_4_4
    (a, s, left), (b, t, right) = (operand(rows, dtype, scale_dtype, block) for rows in (144, 32))

    def products(a, s):
        old = torch._scaled_mm(a, b.t(), s, t, out_dtype=torch.float32)
        return old, functional.scaled_mm(a, b.t(), s, recipe, t, recipe, swizzle, swizzle, output_dtype=torch.float32)

    if route:
        module = torchlower.lower(products, (a, s), **route)
        assert ("f4E2M1FN" in str(module), "f8E8M0FNU" in str(module)) == (dtype is FP4, scale_dtype is E8M0)
    compiled = module.compile() if route else torchlower.compile(products, (a, s))
    assert_matches(compiled(a, s), [left @ right.T] * 2, cancels=SUMS)


def test_packed_pairs_are_moved_but_not_computed_with(tmp_path):
    bits = torch.randint(256, (4, 6), dtype=torch.uint8)
    torchlower.lower(lambda x: (x[1:].t(), x.view(torch.uint8) // 2), bits.view(FP4)).save(tmp_path / "pairs.mlir")
    moved, halved = torchlower.load(tmp_path / "pairs.mlir").compile()(bits.view(FP4))
    assert moved.dtype is FP4
    assert_matches([moved.view(torch.uint8), halved], [bits[1:].t(), bits // 2])
    with pytest.raises(torchlower.LoweringError, match="packed 4-bit floats"):
        torchlower.lower(lambda x: x.float(), bits.view(FP4))


@pytest.mark.parametrize("config", [Float8WeightOnlyConfig, NVFP4WeightOnlyConfig])
def test_torchaos_weights_stay_narrow(config):
    model, x = nn.Sequential(nn.Linear(64, 32, bias=False)), torch.randn(3, 64)
    quantize_(model, config())
    module = torchlower.lower(model, x)
    assert "f8E4M3FN" in str(module)
    assert_matches(module.compile()(x), model(x), cancels=SUMS)
