"""Fine-tunes distilgpt2 on a few sentences, with each step as one compiled program.

python -m examples.train --steps 10
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchlower

TEXT = (
    "A lowering turns each operator of a model into a few primitives, and a target prints those as text. "
    "An engine compiles the text, and runs it on the memory of the tensors that it is given."
)


def next_token_loss(model, tokens):
    return model(tokens, labels=tokens, use_cache=False).loss


def fine_tune(model, tokens, steps, engine="xla", learning_rate=1e-4):
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    step = torchlower.train_step(model.train(), optimizer, next_token_loss, engine=engine, max_grad_norm=1.0)
    for _ in range(steps):
        yield step(tokens).item()
        schedule.step()


def load(name="distilbert/distilgpt2"):
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(name), tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--engine", default="xla", choices=["xla", "iree"])
    options = parser.parse_args()
    for number, loss in enumerate(fine_tune(*load(), options.steps, options.engine), 1):
        print(f"step {number}: loss {loss:.3f}")


if __name__ == "__main__":
    main()
