"""Fine-tunes distilgpt2 on the docstrings of Python's standard library, in batches of varying length.

python -m examples.train --steps 200 --compare
"""

import argparse
import copy
import importlib
import inspect
import itertools
import random

import torch
from torch.export import Dim
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchlower

MODULES = ["argparse", "collections", "decimal", "difflib", "inspect", "ipaddress", "logging", "pathlib", "tarfile"]
MAX_LENGTH = 32
MAX_GRAD_NORM = 1.0


def next_token_loss(model, tokens, mask=None):
    labels = tokens if mask is None else tokens.masked_fill(mask == 0, -100)
    return model(tokens, attention_mask=mask, labels=labels, use_cache=False).loss


def optimizer_and_schedule(model, steps, learning_rate):
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)


def fine_tune(model, batches, engine=None, learning_rate=5e-5):
    """Yields each step's loss. One program serves every batch."""
    optimizer, schedule = optimizer_and_schedule(model, len(batches), learning_rate)
    sizes = {0: Dim("batch"), 1: Dim("length", max=MAX_LENGTH)}
    options = {"engine": engine, "max_grad_norm": MAX_GRAD_NORM, "dynamic_shapes": (sizes, sizes)}
    step = torchlower.train_step(model, optimizer, next_token_loss, **options)
    for tokens, mask in batches:
        yield step(tokens, mask).item()
        schedule.step()


def fine_tune_in_eager(model, batches, learning_rate=5e-5):
    optimizer, schedule = optimizer_and_schedule(model, len(batches), learning_rate)
    for tokens, mask in batches:
        loss = next_token_loss(model, tokens, mask)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()
        schedule.step()


def sentences():
    """The first paragraph of each docstring, in a fixed random order."""
    members = [each for name in MODULES for each in vars(importlib.import_module(name)).values()]
    members += [each for kind in members if inspect.isclass(kind) for each in vars(kind).values()]
    paragraphs = {(each.__doc__ or "").split("\n\n")[0].strip() for each in members if inspect.isroutine(each)}
    texts = sorted({" ".join(text.split()) for text in paragraphs if len(text.split()) > 4})
    return random.Random(0).sample(texts, len(texts))


def load(steps, batch_size=2, name="distilbert/distilgpt2"):
    """The model, and a batch for each step, padded to its longest text."""
    tokenizer, texts = AutoTokenizer.from_pretrained(name), itertools.cycle(sentences())
    tokenizer.pad_token = tokenizer.eos_token
    options = {"padding": True, "truncation": True, "max_length": MAX_LENGTH, "return_tensors": "pt"}
    encoded = [tokenizer(list(itertools.islice(texts, batch_size)), **options) for _ in range(steps)]
    return AutoModelForCausalLM.from_pretrained(name), [(each.input_ids, each.attention_mask) for each in encoded]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--engine", default="native", choices=["native", "xla", "iree"])
    parser.add_argument("--compare", action="store_true", help="train a copy in eager too, both without dropout")
    options = parser.parse_args()
    model, batches = load(options.steps)
    if not options.compare:
        for number, loss in enumerate(fine_tune(model.train(), batches, options.engine), 1):
            print(f"step {number}: loss {loss:.3f}")
        return
    model.eval()  # the two would draw different masks for dropout
    pairs = zip(
        fine_tune(copy.deepcopy(model), batches, options.engine), fine_tune_in_eager(model, batches), strict=True
    )
    largest = 0.0
    for number, (loss, expected) in enumerate(pairs, 1):
        largest = max(largest, abs(loss - expected))
        print(f"step {number}: loss {loss:.5f}, in eager {expected:.5f}")
    print(f"the largest difference is {largest:.1e}")


if __name__ == "__main__":
    main()
