"""The four real models, as their libraries give them. The slow variants differ only in engine or in size."""

import functools

import pytest

import torchlower
from examples.models import MODELS
from tests.helpers import (
    DEEP,
    ENGINES,
    assert_gradients_match,
    assert_matches,
    slow,
    slow_except,
    tensors_in,
    text_runner,
)

EXAMPLE_SIZES = {"resnet18": (2, 64, 96)}
OTHER_SIZES = {"resnet18": [(1, 80, 64), (3, 97, 70), (2, 128, 65)]}
TOKEN_SIZES = [(1, 7), (3, 1), (4, 19)]


@functools.cache
def load(name):
    return MODELS[name].load()


def example(name):
    return MODELS[name].inputs(*EXAMPLE_SIZES.get(name, (2, 9)))


@pytest.mark.parametrize("engine", slow_except(ENGINES, "native"))
@pytest.mark.parametrize("name", MODELS)
def test_outputs(name, engine):
    model, inputs = load(name), example(name)
    actual, expected = torchlower.compile(model, (), inputs, engine=engine)(**inputs), model(**inputs)
    assert type(actual) is type(expected)
    assert_matches(actual, expected, cancels=DEEP)


@pytest.mark.parametrize("engine", slow_except(ENGINES, "native"))
@pytest.mark.parametrize("name", slow_except(MODELS, "resnet18", "llama"))
def test_parameter_gradients(name, engine):
    assert_gradients_match(load(name), example(name), engine)


@pytest.mark.parametrize("target", ["stablehlo", *slow("linalg")])
@pytest.mark.parametrize("name", slow_except(MODELS, "resnet18"))
def test_one_dynamic_text_serves_every_size(name, target):
    model = load(name)
    module = torchlower.lower(model, (), example(name), target=target, dynamic_shapes=MODELS[name].dynamic_shapes)
    run = text_runner(module)
    for sizes in OTHER_SIZES.get(name, TOKEN_SIZES):
        inputs = MODELS[name].inputs(*sizes)
        assert_matches(run(*inputs.values()), tensors_in(model(**inputs)), cancels=DEEP)
