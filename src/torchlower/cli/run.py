"""`torchlower run`."""

import io
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import safetensors.torch
import torch

from torchlower.cli.console import EngineName, working
from torchlower.cli.inputs import read_inputs
from torchlower.driver.module import load
from torchlower.errors import ArgumentError
from torchlower.ir import TensorType
from torchlower.serialization.files import replacing
from torchlower.signature import Signature, Slot
from torchlower.tensors import TORCH_DTYPES, ir_dtype

_SHOWN = 6  # elements of each output


@click.command()
@click.argument("module", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("files", nargs=-1, metavar="[INPUT]...")
@click.option("-i", "--input", "inputs", multiple=True, metavar="INPUT", help="Another way to give an input.")
@click.option("-e", "--engine", type=EngineName(), help="[default: the target's own]")
@click.option("-f", "--function", metavar="NAME", help="The function to call, if the module has several.")
@click.option(
    "--weights",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="A safetensors file, or a sharded checkpoint's folder or index. If repeated, later ones win.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the first call's outputs to this .safetensors file, or a lone one to this .npy file.",
)
@click.option("-n", "--repeat", type=click.IntRange(0), default=10, show_default=True, help="Calls to time.")
def run(
    module: Path,
    files: Sequence[str],
    inputs: Sequence[str],
    engine: str | None,
    function: str | None,
    weights: Sequence[Path],
    output: Path | None,
    repeat: int,
) -> None:
    """Run a saved module, and time it.

    An INPUT is [NAME=]FILE.npy, a .npz or .safetensors file whose keys are the inputs' names, or
    [NAME=]SHAPE[:TYPE] for made-up values. Those without a name fill the other inputs in order.

    \b
      torchlower run model.mlir x.npy -o y.npy
      torchlower run gpt.mlir input_ids=ids.npy attention_mask=mask.npy
    """
    with working("Loading") as now:
        loaded = load(module, weights=list(weights) or None)
        names = list(loaded.signatures)
        function = function or (names[0] if len(names) == 1 else "main")
        if function not in names:
            raise click.UsageError(f"choose a function with --function; the module has {', '.join(names)}")
        signature = loaded.signatures[function]
        results = [slot for slot in signature.results if slot.kind == "output"]
        _check_output(output, results)
        arguments = _arguments(signature, *read_inputs([*files, *inputs]))
        now("Compiling")
        start = time.perf_counter()
        compiled = loaded.compile(engine)
        call = (compiled if len(names) == 1 else compiled[function]).run
        outputs = {slot.name: _as_tensor(value, slot) for slot, value in zip(results, call(arguments), strict=True)}
        first = time.perf_counter() - start
        if output:
            _write(output, outputs)
        times = []
        for done in range(repeat):
            now(f"Timing call {done + 1} of {repeat}")
            start = time.perf_counter()
            call(arguments)
            times.append(time.perf_counter() - start)
    for name, tensor in outputs.items():
        click.echo(f"{name}: {TensorType(tensor.shape, ir_dtype(tensor.dtype))} {_preview(tensor)}")
    click.echo(f"compile and first call: {first:.3f} s")
    if times:
        median, low, high = (f"{1e3 * pick(times):.3f}" for pick in (statistics.median, min, max))
        click.echo(f"call: {median} ms (median of {repeat}, from {low} to {high})")


def _as_tensor(value: Any, slot: Slot) -> torch.Tensor:
    return torch.as_tensor(value, dtype=TORCH_DTYPES[slot.type.dtype]).clone()


def _arguments(signature: Signature, positional: list[torch.Tensor], named: Mapping[str, torch.Tensor]) -> list[Any]:
    slots = [slot for slot in signature.arguments if slot.kind == "input"]
    takes = f"the function takes ({', '.join(map(str, slots))})"
    if unknown := named.keys() - {slot.name for slot in slots}:
        raise ArgumentError(f"there is no input named {', '.join(map(repr, sorted(unknown)))}; {takes}")
    unnamed = [slot.name for slot in slots if slot.name not in named]
    if len(unnamed) != len(positional):
        raise ArgumentError(f"got {len(positional) + len(named)} inputs, but {takes}")
    given = {**named, **dict(zip(unnamed, positional, strict=True))}
    return [_converted(given[slot.name], slot) for slot in slots]


def _converted(tensor: torch.Tensor, slot: Slot) -> torch.Tensor:
    """A .npy file cannot hold every type, so another is accepted wherever no value changes."""
    dtype = TORCH_DTYPES[slot.type.dtype]
    if tensor.dtype == dtype or tensor.is_complex() != dtype.is_complex:
        return tensor
    converted = tensor.to(dtype)
    unchanged = (converted.to(tensor.dtype) == tensor) & (converted.to(torch.cdouble) == tensor.to(torch.cdouble))
    if not (unchanged | (converted.isnan() & tensor.isnan())).all():
        raise ArgumentError(f"input '{slot.name}' must be {dtype}, and converting its {tensor.dtype} changes values")
    return converted


def _check_output(path: Path | None, results: Sequence[Slot]) -> None:
    if path is None or path.suffix.lower() == ".safetensors":
        return
    if path.suffix.lower() != ".npy":
        raise click.UsageError("--output must end in .safetensors or .npy")
    if len(results) != 1:
        raise click.UsageError(f"a .npy file holds one tensor, and there are {len(results)}; use .safetensors")


def _write(path: Path, outputs: Mapping[str, torch.Tensor]) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        if path.suffix.lower() == ".npy":
            (tensor,) = outputs.values()
            is_native = not tensor.is_floating_point() or (tensor.dtype != torch.bfloat16 and tensor.itemsize > 1)
            stream = io.BytesIO()  # NumPy's own write to a file can lose the error of a full disk
            np.save(stream, (tensor if is_native else tensor.float()).numpy())
            file.write(stream.getbuffer())
        else:
            stored = {n: torch.view_as_real(t) if t.dtype == torch.cdouble else t for n, t in outputs.items()}
            file.write(safetensors.torch.save(stored))


def _preview(tensor: torch.Tensor) -> str:
    items = [
        f"{item:.6g}" if isinstance(item, float | complex) else str(item) for item in tensor.flatten()[:_SHOWN].tolist()
    ]
    return f"[{', '.join(items)}{', ...' * (tensor.numel() > _SHOWN)}]"
