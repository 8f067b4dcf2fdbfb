import pytest
import torch
from torch import nn
from torch.nn import functional

from torchlower.driver.frontend import capture, to_function
from torchlower.passes.exactness import exact_convolutions
from torchlower.passes.inline import inline_all_composites
from torchlower.passes.simplify import fold_weights

X = torch.zeros(1, 4, 8, 8)


def is_exact(program):
    return bool(exact_convolutions(fold_weights(inline_all_composites(to_function(capture(program, (X,))).graph))))


HARMLESS = [
    *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(), nn.PReLU(4), nn.ELU(), nn.SELU(), nn.CELU(), nn.GELU(), nn.SiLU()),
    *(nn.Mish(), nn.Hardswish(), nn.Hardsigmoid(), nn.Softplus(), nn.LogSigmoid(), nn.Softmax(1)),
    *(nn.MaxPool2d(2), nn.MaxPool2d(2, return_indices=True), nn.AvgPool2d(2), nn.AdaptiveMaxPool2d(2)),
    *(nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.Upsample(scale_factor=2, mode="bilinear")),
]


@pytest.mark.parametrize("layer", HARMLESS, ids=lambda layer: type(layer).__name__)
def test_activations_pools_and_norms_are_no_jumps(layer):
    model = nn.Sequential(nn.Conv2d(4, 4, 3), layer).eval()
    assert not is_exact(lambda x: y[0] if isinstance(y := model(x), tuple) else y)


@pytest.mark.parametrize("after", [torch.floor, torch.sign, nn.Hardshrink(), lambda y: y.argmax(1), lambda y: y % 2])
def test_jumps(after):
    convolution = nn.Conv2d(4, 4, 3)
    assert is_exact(lambda x: after(convolution(x).relu() * 2))


def test_counting_a_mask():
    weights, ones = torch.randn(4, 4, 3, 3), torch.ones(4, 4, 3, 3)
    assert is_exact(lambda x: 1 / functional.conv2d(x, ones))
    assert is_exact(lambda x: 1 / functional.conv2d(x, torch.ones_like(weights)))
    assert is_exact(lambda x: functional.conv2d((x > 0).float(), weights))
