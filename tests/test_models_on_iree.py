"""The real models on IREE: one compiled module at several sizes, and gradients."""

import pytest
import torch

import torchlower
from examples.models import MODELS
from tests.helpers import assert_matches, gradients

pytestmark = pytest.mark.slow

TOKEN_SIZES = [(1, 1), (3, 7), (1, 33)]
SIZES = {"resnet18": [(1, 64, 96), (3, 75, 50), (1, 224, 224)]} | dict.fromkeys(
    MODELS.keys() - {"resnet18"}, TOKEN_SIZES
)
EXAMPLE_SIZES = {"resnet18": (2, 128, 160)}


def load(name):
    model = MODELS[name].load()
    if hasattr(model, "config"):
        model.config.use_cache = False
    return model, MODELS[name].inputs(*EXAMPLE_SIZES.get(name, ()))


@pytest.mark.parametrize("name", MODELS)
def test_one_module_runs_at_every_size(name):
    model, example = load(name)
    compiled = torchlower.compile(model, (), example, engine="iree", dynamic_shapes=MODELS[name].dynamic_shapes)
    for sizes in SIZES[name]:
        inputs = MODELS[name].inputs(*sizes)
        with torch.no_grad():
            assert_matches(compiled(**inputs), model(**inputs))


@pytest.mark.parametrize("name", MODELS)
def test_gradients(name):
    model, inputs = load(name)
    if name == "resnet18":  # in f32, a ReLU whose input is near zero flips, and changes the gradients behind it
        model, inputs = model.double(), {"x": torch.randn(2, 3, 64, 64, dtype=torch.float64)}
    torch.compiler.reset()
    compiled = torch.compile(model, backend="torchlower", fullgraph=True, options={"engine": "iree"})
    assert_matches(gradients(compiled, model, kwargs=inputs), gradients(model, model, kwargs=inputs))
