"""Models from the hub, with dynamic sizes, against ONNX Runtime."""

import pytest
import torch
from huggingface_hub import hf_hub_download

import torchlower
from tests.helpers import DEEP, assert_matches
from torchlower.frontends.onnx.reference import Reference


def sentences(batch, length):
    mask = (torch.arange(length) < length - torch.arange(batch)[:, None]).long()
    return {"input_ids": torch.randint(1000, 9000, (batch, length)), "attention_mask": mask, "token_type_ids": 0 * mask}


def test_minilm():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    compiled, reference = torchlower.compile(path), Reference(path)
    for inputs in (sentences(1, 7), sentences(3, 20)):
        assert_matches(compiled(**inputs), reference(**inputs), cancels=DEEP)
    counts = [f"{name} ({count})" for name, count in (("attention", 6), ("gelu", 6), ("layer_norm", 13))]
    assert all(count in compiled.explain() for count in counts)


@pytest.mark.slow
def test_quantized_minilm():
    """A rounding that falls the other way moves later layers by steps, so it is held to the cost of quantizing."""
    paths = [hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/model{kind}.onnx") for kind in ("_quantized", "")]
    compiled = torchlower.compile(paths[0])
    for inputs in (sentences(1, 7), sentences(3, 20)):
        theirs, exact = (Reference(path)(**inputs) for path in paths)
        assert (compiled(**inputs) - theirs).norm() < 0.5 * (exact - theirs).norm()


@pytest.mark.slow
def test_a_voice():
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    compiled, reference = torchlower.compile(path), Reference(path)
    for length in (9, 23):
        phonemes = {"input": torch.randint(1, 100, (1, length)), "input_lengths": torch.tensor([length])}
        inputs = {**phonemes, "scales": torch.tensor([0.0, 1.0, 0.0])}
        assert_matches(compiled(**inputs), reference(**inputs), cancels=DEEP)
