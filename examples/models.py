"""The four real models that the tests and benchmarks share, each with a maker of inputs at any size."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.export import Dim

from examples.resnet import resnet18


@dataclass(frozen=True)
class Example:
    load: Callable[[], torch.nn.Module]
    inputs: Callable[..., dict]  # sizes -> keyword arguments
    dynamic_shapes: dict


def _images(batch=1, height=224, width=224):
    return {"x": torch.randn(batch, 3, height, width)}


def _padded_tokens(batch=2, length=16):
    """Every row but the first ends in padding."""
    lengths = (length - torch.arange(batch) * 3 % length)[:, None]
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": torch.randint(1, 2000, (batch, length)) * mask, "attention_mask": mask}


def _minilm():
    from transformers import AutoModel

    return AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()


def _distilgpt2():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()


def _small_llama():
    """Randomly initialised, with grouped-query attention and tied embeddings: 15 million parameters."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=8192,
        hidden_size=512,
        intermediate_size=1376,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
        tie_word_embeddings=True,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return LlamaForCausalLM(config).eval()


_TOKEN_AXES = {0: Dim("batch", max=64), 1: Dim("length", max=256)}
_DYNAMIC_TOKENS = {"input_ids": _TOKEN_AXES, "attention_mask": _TOKEN_AXES}

MODELS = {
    "resnet18": Example(resnet18, _images, {"x": {0: Dim("batch", max=64), 2: Dim.AUTO, 3: Dim.AUTO}}),
    "minilm": Example(_minilm, _padded_tokens, _DYNAMIC_TOKENS),
    "distilgpt2": Example(_distilgpt2, _padded_tokens, _DYNAMIC_TOKENS),
    "llama": Example(_small_llama, _padded_tokens, _DYNAMIC_TOKENS),
}
