"""Lowers and saves a Llama of the 8B model's width on the `meta` device, at several depths."""

import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import click
import torch
from torch.export import Dim

import torchlower
from benchmarks.timing import print_heading, print_row

LAYERS = (8, 16, 32, 80)


@dataclass(frozen=True)
class Figures:
    parameters: int
    seconds: float
    cpu_seconds: float
    peak_bytes: int  # of the whole process, its imports included
    text_bytes: int
    text_lines: int


def _llama(layers):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        use_cache=False,
    )
    with torch.device("meta"):
        return LlamaForCausalLM(config).to(torch.bfloat16).eval()


def _measure_here(layers, target, dynamic, outline):
    model, ids = _llama(layers), torch.zeros(1, 128, dtype=torch.int64)
    shapes = {"input_ids": {1: Dim("length", max=4096)}} if dynamic else None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "llama.mlir")
        start, cpu_start = time.perf_counter(), time.process_time()
        torchlower.lower(model, ids, target=target, dynamic_shapes=shapes, weights="external", outline=outline).save(
            path
        )
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        peak = 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])
        lines = path.read_bytes().count(b"\n")
        return Figures(model.num_parameters(), seconds, cpu_seconds, peak, path.stat().st_size, lines)


def measure(layers, target, dynamic=False, outline=False):
    """In a fresh process, so that nothing is cached and the peak of memory is this lowering's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_here, layers, target, dynamic, outline).result()


@click.command(help=__doc__)
@click.option("--target", default="stablehlo", show_default=True)
@click.option("--layers", "depths", type=int, multiple=True, default=LAYERS, show_default=True)
@click.option("--dynamic", is_flag=True, help="Make the length dynamic.")
def main(target, depths, dynamic):
    columns = ("Parameters", "Time (s)", "Peak memory (GB)", "Lines", "Text (MB)", "Outlined: lines", "Text (MB)")
    print_heading(f"Llama on meta, to {target}", "Layers", *columns)
    for layers in depths:
        found, outlined = measure(layers, target, dynamic), measure(layers, target, dynamic, outline=True)
        costs = f"{found.seconds:.1f}", f"{found.peak_bytes / 1e9:.2f}"
        texts = (
            cell for each in (found, outlined) for cell in (f"{each.text_lines:,}", f"{each.text_bytes / 1e6:.2f}")
        )
        print_row(str(layers), f"{found.parameters / 1e9:.1f} B", *costs, *texts)


if __name__ == "__main__":
    main()
