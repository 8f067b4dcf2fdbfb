"""Greedy generation from two functions, `prefill` and `decode`, that share a KV cache.

python -m examples.generate --model HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is"
"""

import argparse
import types

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import torchlower


class CachedModel(nn.Module):
    """A causal language model whose static cache is held in buffers, which makes it state of the program."""

    def __init__(self, model, capacity):
        super().__init__()
        self.model, self.capacity, config = model, capacity, model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        self.register_buffer("length", torch.tensor(0))
        for index in range(config.num_hidden_layers):
            for name in (f"keys_{index}", f"values_{index}"):
                self.register_buffer(name, torch.zeros(1, heads, capacity, width, dtype=model.dtype))

    def forward(self, tokens, restart):
        """Appends `tokens` to the text so far, or starts a new text with them, and gives the next token."""
        if restart:
            self.length.zero_()
        cache = StaticCache(self.model.config, self.capacity)
        for index, layer in enumerate(cache.layers):
            layer.keys, layer.values = self.get_buffer(f"keys_{index}"), self.get_buffer(f"values_{index}")
            layer.cumulative_length, layer.device, layer.is_initialized = self.length.clone(), tokens.device, True
        logits = self.model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
        self.length += tokens.shape[1]
        return logits.argmax(-1)


class Entry(nn.Module):
    def __init__(self, cached, restart):
        super().__init__()
        self.cached, self.restart = cached, restart

    def forward(self, tokens):
        return self.cached(tokens, self.restart)


def export(cached):
    prompt, token = torch.zeros(1, 3, dtype=torch.int64), torch.zeros(1, 1, dtype=torch.int64)
    any_length = ({1: torch.export.Dim("prompt", max=cached.capacity - 1)},)
    return {
        "prefill": torch.export.export(Entry(cached, restart=True), (prompt,), dynamic_shapes=any_length),
        "decode": torch.export.export(Entry(cached, restart=False), (token,)),
    }


def compile(cached, engine=None):
    return types.SimpleNamespace(
        **{name: torchlower.compile(each, engine=engine) for name, each in export(cached).items()}
    )


def lower(cached, target="stablehlo"):
    """One portable module, in which the functions share the weights too."""
    return torchlower.lower(export(cached), target=target, weights="external")


def generate(functions, prompt, count, capacity):
    if prompt.shape[1] + count > capacity:
        raise ValueError(f"{prompt.shape[1]} tokens of prompt and {count} new ones do not fit a cache of {capacity}")
    tokens = [functions.prefill(prompt)]
    while len(tokens) < count:
        tokens.append(functions.decode(tokens[-1]))
    return torch.cat(tokens, dim=1)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The history of the compiler begins")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--target", choices=["stablehlo", "linalg"], help="run this text, and not the native engine")
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids
    capacity = max(prompt.shape[1] + options.tokens, 8)
    cached = CachedModel(model, capacity)
    functions = lower(cached, options.target).compile() if options.target else compile(cached)
    print(options.prompt + tokenizer.decode(generate(functions, prompt, options.tokens, capacity)))


if __name__ == "__main__":
    main()
