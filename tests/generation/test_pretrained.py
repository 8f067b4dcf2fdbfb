import pytest
import torch
import transformers as tf

import torchlower
from benchmarks.generation import divergence
from benchmarks.llama_cpp import SMOL, smol

pytestmark = pytest.mark.slow


def test_a_chat_gets_eagers_answer():
    model, messages = smol(), [{"role": "user", "content": "What does a compiler do?"}]
    inputs = tf.AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    assert torch.equal(*(x.generate(**inputs, max_new_tokens=32) for x in (torchlower.generator(model), model)))


@pytest.mark.parametrize(("quantize", "bound"), [("int8", 0.01), ("int4", 0.13)])
def test_rounding_keeps_the_distribution_of_the_next_token(quantize, bound):
    assert divergence(smol(), quantize) < bound
