"""Built models: their speed against `compile`, their size, and the time from a launch to the first result."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import torchlower
from benchmarks import peers, workloads
from benchmarks.llama_cpp import smol
from benchmarks.timing import check_agreement, print_heading, print_means, print_row, race

_MODELS = ("resnet50", "mobilenet", "vit", "minilm", "llama")
_LAUNCHES, _TOKENS = 15, 64
_INPUTS = "import numpy as np; ids, mask = np.arange(64)[None] * 37 + 1000, np.ones((1, 64), np.int64)\n"
_OURS = "import minilm; print(minilm.load()(ids, mask).flat[0])"
_THEIRS = """
import sys, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
print(session.run(None, {each.name: x for each, x in zip(session.get_inputs(), (ids, mask))})[0].flat[0])
"""


def _row(label, folder, compiled, built):
    compiled, built = race({"compiled": compiled, "built": built}).values()
    beyond = sum(path.stat().st_size for path in folder.iterdir() if path.is_file() and path.suffix != ".weights")
    print_row(label, compiled, built, f"{compiled.median / built.median:.2f}x", f"{beyond / 1e3:.0f}")
    return [compiled.median / built.median]


def _speed(name, root):
    model, sizes = workloads.load(name), workloads.SIZES[name][0]
    args = workloads.inputs(name, sizes)
    sides = torchlower.compile(model, args), torchlower.load(folder := torchlower.build(model, args, root / name))
    check_agreement(sides[1](*args), model(*args))
    return _row(workloads.label(name, sizes), folder, *(functools.partial(side, *args) for side in sides))


def _decoding(root):
    model, prompt = smol(), torch.arange(100, 102)[None]
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    llm = torchlower.generator(model, "int4")
    built = torchlower.load(folder := torchlower.build(llm, root / "smol"))

    def decode():
        logits = built.prefill(prompt)
        for _ in range(_TOKENS - 1):
            logits = built.decode(torch.from_numpy(logits.numpy().argmax(-1, keepdims=True)))

    generate = functools.partial(llm.generate, prompt, max_new_tokens=_TOKENS, do_sample=False)
    return _row(f"SmolLM2-135M, `int4`, {_TOKENS} tokens", folder, generate, decode)


def _first_result(command, folder):
    """The time until it prints, and what."""
    environment = os.environ | {"PYTHONPATH": str(folder), "ORT_DISABLE_TELEMETRY": "1"}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment | {"PYTHONUNBUFFERED": "1"}) as process:
        value = float(process.stdout.readline())
        return time.perf_counter() - start, value


def _launches(folder):
    source, args = Path(__file__).with_name("first_result.c"), workloads.inputs("minilm", (1, 64))
    linking = [f"-I{folder}", f"-L{folder}", "-lminilm", f"-Wl,-rpath,{folder}"]
    subprocess.run(["cc", source, *linking, "-o", folder / "first"], check=True)
    exported = peers.exported(workloads.load("minilm"), args, "minilm 1x64")
    commands = {
        "A C program": [folder / "first", folder / "minilm.weights"],
        "Python": [sys.executable, "-c", _INPUTS + _OURS],
        "Python with ONNX Runtime": [sys.executable, "-c", _INPUTS + _THEIRS, exported],
    }
    rounds = [[_first_result(command, folder) for command in commands.values()] for _ in range(_LAUNCHES)]
    assert max(value for _, value in rounds[0]) - min(value for _, value in rounds[0]) < 1e-4
    print_heading("MiniLM, from launch to the first result", "From", "Time (ms)")
    for label, launches in zip(commands, zip(*rounds, strict=True), strict=True):
        print_row(label, f"{1000 * statistics.median(seconds for seconds, _ in launches):.0f}")


@torch.no_grad()
def run(names):
    print_heading("Built models", "Model", "Compiled (ms)", "Built (ms)", "Ratio", "Size beyond the weights (KB)")
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        print_means("Geometric mean", 3, [*(_speed(name, root) for name in _MODELS), _decoding(root)])
        _launches(root / "minilm")
