"""A generator's start, memory and quality, and encoder-decoder models against their own `generate`."""

import gc
import os
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq, AutoTokenizer

import torchlower
from benchmarks.llama_cpp import SMOL, gguf_files, smol
from benchmarks.timing import in_fresh_process, print_heading, print_row, race, resident_bytes
from torchlower.engines.native.runtime.executable import NativeExecutable

_PROSE = Path(__file__).with_name("prose.txt")
_TOKENS = 64


def _start_and_memory(quantize):
    """The memory is the mean of three more generators, so that the libraries which any needs do not count."""
    os.environ["TORCHLOWER_CACHE_BYTES"] = "0"
    generators, seconds, resident = [], [], []
    for _ in range(4):
        model, start = smol(), time.perf_counter()
        generators.append(torchlower.generator(model, quantize))
        generators[-1].generate(torch.arange(100, 116)[None], max_new_tokens=1)
        seconds.append(time.perf_counter() - start)
        del model
        resident.append(resident_bytes())
    packed = sum(each._constants.nbytes for each in gc.get_objects() if type(each) is NativeExecutable)
    return seconds[0], packed / 4, (resident[-1] - resident[0]) / 3


@torch.no_grad()
def divergence(model, quantize):
    tokens = AutoTokenizer.from_pretrained(SMOL)(_PROSE.read_text(), return_tensors="pt").input_ids
    exact, ours = (each(tokens).logits[0].log_softmax(-1) for each in (model, torchlower.generator(model, quantize)))
    return torch.nn.functional.kl_div(ours, exact, log_target=True, reduction="batchmean").item()


def _widths():
    print_heading(
        "SmolLM2-135M",
        "Weights",
        "First token, cold (s)",
        "Packed weights (MB)",
        "GGUF file (MB)",
        "All memory (MB)",
        "KL divergence",
    )
    model = smol()
    with tempfile.TemporaryDirectory() as folder:
        files = [path.stat().st_size for path in gguf_files(model, folder).values()]
    for quantize, size in zip((None, "int8", "int4"), files, strict=True):
        seconds, packed, memory = in_fresh_process(_start_and_memory, quantize)
        cells = (
            f"{seconds:.1f}",
            *(f"{each / 1e6:.0f}" for each in (packed, size, memory)),
            f"{abs(divergence(model, quantize)):.4f}",
        )
        print_row(quantize or "f32", *cells)


def _encoder_decoders():
    words = " ".join(_PROSE.read_text().split()[:96])
    text = AutoTokenizer.from_pretrained("google-t5/t5-small")(f"summarize: {words}", return_tensors="pt")
    yield "T5 small", AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"), dict(text)
    sound = {"input_features": torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0)), "language": "en"}
    yield "Whisper tiny", AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny"), sound


def _race(model, inputs):
    options = inputs | {"min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS}
    sides = {"eager": model, "ours": torchlower.generator(model), "int8": torchlower.generator(model, "int8")}
    assert torch.equal(sides["ours"].generate(**options), model.generate(**options))
    return race({name: lambda each=each: each.generate(**options) for name, each in sides.items()}).values()


def run(_):
    _widths()
    print_heading(f"Encoding and {_TOKENS} tokens", "Model", "Eager (ms)", "torchlower (ms)", "Ratio", "With int8 (ms)")
    ratios = {}
    for name, model, inputs in _encoder_decoders():
        eager, ours, rounded = _race(model, inputs)
        ratios[name] = eager.median / ours.median
        print_row(name, eager, ours, f"{ratios[name]:.2f}x", rounded)
    return ratios
