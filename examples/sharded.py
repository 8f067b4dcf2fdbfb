"""Trains a small Llama on a mesh of four devices, in one process or in several.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m examples.sharded --style fully-sharded --checkpoint run
"""

import argparse
import os
from pathlib import Path

import torch
from torch.distributed.tensor import Replicate, Shard
from transformers import LlamaConfig, LlamaForCausalLM

import torchlower
from torchlower import Sharding

COLUMNS, ROWS = (Replicate(), Shard(0)), (Replicate(), Shard(1))
STYLES = {
    "data-parallel": Sharding({"data": 4}, inputs=[Shard(0)]),
    "fully-sharded": Sharding({"data": 4}, inputs=[Shard(0)], parameters={"*": Shard(0)}),
    "tensor-parallel": Sharding(
        {"model": 4},
        parameters={"*.o_proj.*": Shard(1), "*.down_proj.*": Shard(1), "*_proj.*": Shard(0)},
    ),
    "data-and-tensor": Sharding(
        {"data": 2, "model": 2},
        inputs=[(Shard(0), Replicate())],
        parameters={"*.o_proj.*": ROWS, "*.down_proj.*": ROWS, "*_proj.*": COLUMNS},
    ),
}


def small_llama():
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    torch.manual_seed(0)  # every process must start from the same weights
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=4))


def next_token_loss(model, tokens):
    return model(tokens, labels=tokens, use_cache=False).loss


def batch(number):
    """Eight runs of consecutive tokens."""
    return (torch.randint(256, (8, 1), generator=torch.Generator().manual_seed(number)) + torch.arange(16)) % 256


def own_part(tokens, sharding):
    rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    return tokens.chunk(processes)[rank] if sharding.inputs else tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--style", choices=STYLES, default="fully-sharded")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from if it exists, and to save to")
    options = parser.parse_args()
    model, sharding = small_llama(), STYLES[options.style]
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    if options.checkpoint and options.checkpoint.exists():
        torchlower.load_checkpoint(options.checkpoint, model, optimizer, sharding=sharding)
    done = int(next((state["step"] for state in optimizer.state.values()), 0))
    step = torchlower.train_step(model, optimizer, next_token_loss, sharding=sharding)
    for number in range(done, options.steps):
        loss = step(own_part(batch(number), sharding))
        if options.checkpoint:
            torchlower.save_checkpoint(options.checkpoint, model, optimizer)
        if os.environ.get("RANK", "0") == "0":
            print(f"step {number + 1}: loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
