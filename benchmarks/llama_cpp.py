"""Generation against `llama-bench`, on the same shapes, threads and bits. `LLAMA_CPP` names its folder.

Build it for this processor (GGML_NATIVE=ON), since a build without AVX is several times slower.
"""

import itertools
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import torchlower
from benchmarks import gguf_file
from benchmarks.timing import print_heading, print_means, print_row, race

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WIDTHS = {"F32": None, "Q8_0": "int8", "Q4_0": "int4"}
_PROMPTS, _TOKENS, _ROUNDS = (128, 1024), 64, 3


def smol():
    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()


def wide():
    """Six layers of the shape of Llama 3.2 1B, with random weights and a smaller vocabulary."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    return LlamaForCausalLM(
        LlamaConfig(**sizes, num_hidden_layers=6, vocab_size=32000, tie_word_embeddings=True)
    ).eval()


MODELS = {"SmolLM2-135M": smol, "Wide, 430M": wide}


def program(name):
    return Path(os.environ["LLAMA_CPP"], name)


def gguf_files(model, folder):
    paths = {width: Path(folder, f"{width}.gguf") for width in _WIDTHS}
    gguf_file.write(model, paths["F32"])
    for width in list(_WIDTHS)[1:]:
        subprocess.run([program("llama-quantize"), paths["F32"], paths[width], width], check=True, capture_output=True)
    return paths


def _theirs(path, prompt):
    """Tokens a second on the prompt and after it, each with the better of its two kinds of attention."""

    def best(*options):
        command = [program("llama-bench"), "-m", path, "-t", str(torch.get_num_threads()), "-fa", "0,1", "-r", "1"]
        output = subprocess.run([*command, "-o", "json", *map(str, options)], check=True, capture_output=True).stdout
        return max(row["avg_ts"] for row in json.loads(output))

    return best("-p", prompt, "-n", 0), best("-p", 0, "-n", _TOKENS, "-d", prompt)


class _Clock:
    """A streamer that notes when each token comes."""

    def __init__(self):
        self.times = []

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def _ours(llm, prompt):
    """The whole of `generate` is timed. Each prompt is new, so none reuses the cache."""
    tokens, clock, start = torch.randint(100, llm.config.vocab_size, (1, prompt)), _Clock(), time.perf_counter()
    llm.generate(tokens, max_new_tokens=_TOKENS + 1, do_sample=False, streamer=clock)
    return prompt / (clock.times[1] - start), _TOKENS / (clock.times[-1] - clock.times[1])


def _bandwidth():
    """Bytes a second: the faster of PyTorch's sum and our own product of one row, each over 512 MB."""
    layer, row = torch.nn.Linear(2048, 65536, bias=False).requires_grad_(False), torch.randn(1, 2048)
    product = torchlower.compile(layer, row)
    timings = race({"sum": layer.weight.sum, "product": lambda: product(row)}, seconds=1)
    return layer.weight.nbytes / min(timing.median for timing in timings.values())


def _race(label, model):
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    ratios = {}
    with tempfile.TemporaryDirectory() as folder:
        for width, path in gguf_files(model, folder).items():
            llm = torchlower.generator(model, _WIDTHS[width])
            _ours(llm, max(_PROMPTS))
            for prompt in _PROMPTS:
                rounds = [(*_theirs(path, prompt), *_ours(llm, prompt)) for _ in range(_ROUNDS)]
                rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
                for phase, theirs, ours in zip(("prompt", "decoding"), rates[:2], rates[2:], strict=True):
                    ratios[f"{label} {width} {phase} {prompt}"] = ours / theirs
                is_streamed = width == "Q8_0" and prompt == min(_PROMPTS)
                share = (
                    f"{rates[3] * path.stat().st_size / (limit := _bandwidth()):.0%} of {limit / 1e9:.0f} GB/s"
                    if is_streamed
                    else ""
                )
                pairs = (
                    (f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}x")
                    for theirs, ours in zip(rates[:2], rates[2:], strict=True)
                )
                print_row(label, width, prompt, *itertools.chain(*pairs), share)
    return ratios


def run(_):
    columns = [f"{phase}: {side}" for phase in ("Prompt", "Decoding") for side in ("llama.cpp", "torchlower", "ratio")]
    print_heading("Generation, in tokens a second", "Model", "Weights", "Prompt", *columns, "Share of the bandwidth")
    ratios = {name: ratio for label, make in MODELS.items() for name, ratio in _race(label, make()).items()}
    print_means("Geometric mean", 8, [[ratio] for ratio in ratios.values()])
    return ratios
