"""PyTorch programs on the reference model, against eager."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlower
from tests.targets.tosa.harness import operators_in
from torchlower.errors import ArgumentError


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def check(function, *arguments, engine="tosa", **options):
    """Compares with eager, and returns how often the module uses each operator."""
    module = torchlower.lower(Function(function), arguments, target="tosa", **options)
    torch.testing.assert_close(module.compile(engine=engine)(*arguments), function(*arguments), equal_nan=True)
    return operators_in(module)


@pytest.mark.parametrize("engine", ["tosa", "iree"])
def test_average_pools_use_the_operator(engine):
    def program(x):
        pools = [
            F.avg_pool2d(x, (3, 4), (2, 3), (1, 1), ceil_mode, count_padding)
            for ceil_mode in (False, True)
            for count_padding in (False, True)
        ]
        return [*pools, F.avg_pool2d(x[0], 2), F.avg_pool1d(x[0], 3, 2, 1), F.avg_pool2d(x, 3, 3, ceil_mode=True)]

    assert check(program, torch.randn(2, 3, 6, 7), engine=engine)["avg_pool2d"] == 7


def test_average_pools_that_the_operator_cannot_express():
    def program(x):
        return F.avg_pool2d(x, 2, divisor_override=3), F.avg_pool3d(x, 2, padding=1)

    assert "avg_pool2d" not in check(program, torch.randn(2, 3, 6, 7))


@pytest.mark.parametrize("engine", ["tosa", "iree"])
def test_resizes_use_the_operator(engine):
    def program(x):
        modes = [("nearest", None), ("nearest-exact", None), ("bilinear", False), ("bilinear", True)]
        sized = [F.interpolate(x, size, mode=m, align_corners=c) for m, c in modes for size in ((12, 16), (4, 11))]
        return [*sized, F.interpolate(x[0], scale_factor=2, mode="linear")]

    assert check(program, torch.randn(2, 3, 6, 8), engine=engine)["resize"] == 9


def test_resizes_that_the_operator_cannot_express():
    def program(x):
        return F.interpolate(x, scale_factor=1.7, mode="bilinear"), F.interpolate(x, scale_factor=2, mode="bicubic")

    assert "resize" not in check(program, torch.randn(1, 2, 6, 8))


def test_channels_stay_last_through_pools_and_resizes():
    model = nn.Sequential(
        *(
            nn.Conv2d(3, 4, 3, padding=1),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.AvgPool2d(3, 2, 1),
            nn.Conv2d(4, 4, 3, groups=4),
        ),
        *(nn.GELU(), nn.Upsample(scale_factor=2), nn.MaxPool2d(2), nn.ConvTranspose2d(4, 2, 3, 2)),
    )
    with torch.no_grad():
        assert check(model.eval(), torch.randn(2, 3, 10, 10))["transpose"] == 2


def test_the_boundary_converts_what_tosa_lacks():
    def program(longs, pixels, z, empty, many):
        return longs * 2, pixels + 100, z * z, empty + 1, empty.sum(), many.transpose(0, 6), longs, torch.ones(2).bool()

    pixels, z = torch.tensor([0, 127, 128, 255], dtype=torch.uint8), torch.randn(3, dtype=torch.complex64)
    check(program, torch.tensor([-5, 2**29]), pixels, z, torch.zeros(0, 3), torch.randn(2, 1, 2, 1, 2, 1, 3))


def test_an_input_that_does_not_fit_is_an_error():
    run = torchlower.compile(Function(torch.neg), (torch.tensor([1, 2]),), engine="tosa")
    with pytest.raises(ArgumentError, match="fit"):
        run(torch.tensor([1, 2**31]))


def test_doubles_need_consent():
    x = torch.tensor([1.5, -2.0], dtype=torch.float64)
    with pytest.raises(torchlower.LoweringError, match=r"(?s)narrow_f64=True.*x \* x"):
        check(lambda x: x * x, x)
    check(lambda x: x * x, x, narrow_f64=True)


def test_random_programs_draw_what_they_draw_on_xla():
    def draw(engine):
        run = torchlower.compile(Function(torch.rand_like), (torch.zeros(100),), engine=engine)
        torch.manual_seed(1)
        return run(torch.zeros(100))

    torch.testing.assert_close(draw("tosa"), draw("xla"), rtol=0, atol=0)


def test_each_function_of_a_module_runs():
    x = torch.randn(3)
    programs = {name: torch.export.export(Function(getattr(torch, name)), (x,)) for name in ("sin", "exp")}
    both = torchlower.lower(programs, target="tosa").compile(engine="tosa")
    torch.testing.assert_close((both.sin(x), both.exp(x)), (x.sin(), x.exp()))


def test_random_integers_of_a_short_span():
    drawn = torchlower.compile(lambda x: torch.randint(-2, 3, x.shape), torch.ones(2000), engine="tosa")(
        torch.ones(2000)
    )
    assert drawn.unique().tolist() == [-2, -1, 0, 1, 2] and (drawn + 2).bincount().min() > 300
