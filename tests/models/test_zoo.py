"""Architectures from `transformers`: static, with a dynamic batch, and with gradients."""

import pytest
import torch
import transformers
from torch.export import Dim

import torchlower
from tests.helpers import DEEP, assert_gradients_match, assert_matches, tensors_in, text_runner
from tests.models.zoo import ZOO

pytestmark = pytest.mark.slow
every_architecture = pytest.mark.parametrize("name", ZOO)


@every_architecture
@pytest.mark.parametrize("engine", ["native", "xla", "iree", "tosa"])
def test_static(name, engine):
    model, inputs = ZOO[name].build(), ZOO[name].inputs(2)
    assert_matches(torchlower.compile(model, (), inputs, engine=engine)(**inputs), model(**inputs), cancels=DEEP)


@every_architecture
@pytest.mark.parametrize("target", ["stablehlo", "linalg"])
def test_dynamic_batch(name, target):
    model, inputs = ZOO[name].build(), ZOO[name].inputs(2)
    spec = {argument: {0: Dim.DYNAMIC} for argument in inputs}
    run = text_runner(torchlower.lower(model, (), inputs, target=target, dynamic_shapes=spec))
    inputs = ZOO[name].inputs(3)
    assert_matches(run(*inputs.values()), tensors_in(model(**inputs)), cancels=DEEP)


@every_architecture
@pytest.mark.parametrize("engine", ["native", "xla", "iree"])
def test_gradients(name, engine):
    assert_gradients_match(ZOO[name].build(), ZOO[name].inputs(2), engine)


def _words(name):
    return {name: torch.randint(3, 20000, (2, 9))}


PRETRAINED = {
    "microsoft/resnet-50": lambda: {"pixel_values": torch.randn(1, 3, 224, 224)},
    "google/vit-base-patch16-224": lambda: {"pixel_values": torch.randn(1, 3, 224, 224)},
    "google-bert/bert-base-uncased": lambda: _words("input_ids"),
    "google-t5/t5-small": lambda: _words("input_ids") | _words("decoder_input_ids"),
    "openai/whisper-tiny": lambda: {"input_features": torch.randn(2, 80, 3000)} | _words("decoder_input_ids"),
}


@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained(name):
    model, inputs = transformers.AutoModel.from_pretrained(name).eval(), PRETRAINED[name]()
    with torch.no_grad():
        assert_matches(torchlower.compile(model, (), inputs)(**inputs), model(**inputs), 1e-3, cancels=DEEP)
