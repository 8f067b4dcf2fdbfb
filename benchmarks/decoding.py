"""Greedy generation with a static cache, against `generate` of `transformers` in eager."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.timing import print_heading, print_row, race
from examples import generate

_MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
_PROMPT, _TOKENS = "The history of the compiler begins", 64


@torch.no_grad()
def _race(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    prompt = AutoTokenizer.from_pretrained(name)(_PROMPT, return_tensors="pt").input_ids
    capacity = prompt.shape[1] + _TOKENS
    functions = generate.compile(generate.CachedModel(model, capacity))
    sides = {
        "eager": lambda: model.generate(prompt, do_sample=False, max_new_tokens=_TOKENS)[0, -_TOKENS:],
        "ours": lambda: generate.generate(functions, prompt, _TOKENS, capacity),
    }
    assert torch.equal(sides["ours"](), sides["eager"]())
    return race(sides, min_rounds=3).values()


def run(_):
    print_heading(f"Decoding {_TOKENS} tokens", "Model", "Eager (tokens/s)", "torchlower (tokens/s)", "Ratio")
    ratios = {}
    for name in _MODELS:
        eager, ours = _race(name)
        ratios[label := name.partition("/")[2]] = eager.median / ours.median
        rates = (f"{_TOKENS / timing.median:.1f} ±{50 * timing.spread:.0f}%" for timing in (eager, ours))
        print_row(label, *rates, f"{ratios[label]:.2f}x")
    return ratios
