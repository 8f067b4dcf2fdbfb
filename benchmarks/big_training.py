"""Compiles, and does not run, a training step of an 8-billion-parameter Llama for 64 simulated devices."""

import time

import click
import torch
from torch.distributed.tensor import Shard
from transformers import LlamaConfig, LlamaForCausalLM

import torchlower
from examples.sharded import next_token_loss


@click.command(help=__doc__)
@click.option("--layers", default=32, show_default=True)
@click.option("--length", default=1024, show_default=True, help="Tokens in each device's one sequence.")
@click.option("--checkpointing/--no-checkpointing", default=True, show_default=True)
def main(layers, length, checkpointing):
    widths = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
    config = LlamaConfig(
        **widths, num_hidden_layers=layers, num_attention_heads=32, num_key_value_heads=8, use_cache=False
    )
    with torch.device("meta"):
        model, tokens = LlamaForCausalLM(config), torch.zeros(64, length, dtype=torch.int64)
    if checkpointing:
        model.gradient_checkpointing_enable()
    sharding = torchlower.Sharding({"data": 64}, inputs=[Shard(0)], parameters={"*": Shard(0)})
    step = torchlower.train_step(model, torch.optim.AdamW(model.parameters()), next_token_loss, sharding=sharding)
    start = time.perf_counter()
    module = step.lower(tokens)
    lowered = time.perf_counter()
    plan = module.plan()
    print(f"{model.num_parameters() / 1e9:.2f} billion parameters on {plan.devices} devices")
    print(f"lowered in {lowered - start:.0f} s, and compiled in {time.perf_counter() - lowered:.0f} s")
    print(f"each device: {plan.arguments / 1e9:.2f} GB of arguments, {plan.temporaries / 1e9:.2f} GB of temporaries")
    print("collectives:", ", ".join(f"{count} {name}" for name, count in plan.collectives.items()))


if __name__ == "__main__":
    main()
