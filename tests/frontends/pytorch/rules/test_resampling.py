"""The ways of resizing and sampling that OpInfo leaves out."""

import itertools

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

from tests.helpers import assert_matches, interpreted

aten = torch.ops.aten
FILTERS = [("bilinear", False), ("bicubic", False), ("bilinear", True), ("bicubic", True), ("lanczos", True)]


@pytest.mark.parametrize(("mode", "antialias"), FILTERS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_a_filter_resizes_an_image_of_any_size(mode, antialias, dtype):
    def resize(x):
        return functional.interpolate(x, (7, 12), mode=mode, antialias=antialias)

    example, x = (torch.randint(256, (1, 2, *plane), dtype=dtype) for plane in [(9, 10), (31, 5)])
    assert_matches(interpreted(resize, example, dynamic_shapes=[{2: Dim.AUTO, 3: Dim.AUTO}], on=[x]), resize(x), 1e-5)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_a_scale_that_keeps_the_size(mode):
    def resize(x):
        return [functional.interpolate(x, scale_factor=(1.2, scale), mode=mode) for scale in (1.1, 2.1, 30.0)]

    x = torch.randn(1, 2, 4, 5)
    assert_matches(interpreted(resize, x), resize(x), 1e-5, cancels="cubic weights have both signs")


@pytest.mark.parametrize("name", ["upsample_bicubic2d", "upsample_bilinear2d", "_upsample_bicubic2d_aa"])
def test_the_gradient_of_resizing(name):
    def gradients(grad):
        options = [((9, 3), True, ()), ((9, 3), False, ()), ((4, 5), False, (1.2, 1.1)), ((4, 3), False, (1.2, 1.7))]
        backward = getattr(aten, f"{name}_backward")
        return [backward(grad, (4, 5), (1, 2, *plane), align, *scales) for plane, align, scales in options]

    grad = torch.randn(1, 2, 4, 5)
    assert_matches(interpreted(gradients, grad), gradients(grad), 1e-5)


def test_an_antialiased_result_may_have_any_size():
    def resize(x):
        return functional.interpolate(x, scale_factor=0.5, mode="bilinear", align_corners=True, antialias=True)

    x, shapes = torch.randn(1, 2, 11, 7), [{2: Dim.DYNAMIC, 3: Dim.DYNAMIC}]
    assert_matches(interpreted(resize, torch.randn(1, 2, 8, 10), dynamic_shapes=shapes, on=[x]), resize(x), 1e-5)


@pytest.mark.parametrize(("rank", "mode"), [(2, 0), (2, 2), (3, 0), (3, 1)])
def test_sampling_an_affine_grid_and_its_gradient(rank, mode):
    def sample(x, theta, grad):
        results = []
        for padding, align in itertools.product(range(3), [False, True]):
            grid = functional.affine_grid(theta, grad.shape, align)
            backward = getattr(aten, f"grid_sampler_{rank}d_backward")
            x_grad, grid_grad = backward(grad, x, grid, mode, padding, align, [True, True])
            theta_grad = aten.affine_grid_generator_backward(grid_grad, grad.shape, align)
            results += [aten.grid_sampler(x, grid, mode, padding, align), x_grad, theta_grad]
        return results

    args = torch.randn(2, 3, *[4, 5, 3][:rank]), torch.randn(2, rank, rank + 1), torch.randn(2, 3, *[3, 4, 2][:rank])
    assert_matches(interpreted(sample, *args), sample(*args))
