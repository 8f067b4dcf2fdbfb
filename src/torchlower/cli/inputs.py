"""Tensors and dynamic dimensions, as a command line gives them."""

import dataclasses
import inspect
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from torchlower.cli.models import Case
from torchlower.errors import LoadError
from torchlower.frontends.onnx import is_onnx
from torchlower.ir import DType
from torchlower.serialization.files import TensorFile
from torchlower.tensors import TORCH_DTYPES, to_tensor

_SHAPE = re.compile(r"(?P<shape>\d+(?:[x,]\d+)*|scalar)(?::(?P<dtype>[\w.]+))?")
_DYNAMIC = re.compile(
    r"(?:(?P<input>.+):)?(?P<axis>-?\d+)(?:=(?P<name>[A-Za-z_]\w*)(?::(?P<min>\d*)\.\.(?P<max>\d*))?)?"
)
_UNNAMED = re.compile(r"arr_\d+")  # what `numpy.savez` calls an array that has no keyword
_DTYPES = {name: theirs for ours, theirs in TORCH_DTYPES.items() for name in (str(ours), ours.value, str(theirs))}


def read_inputs(specs: Iterable[str]) -> tuple[list[torch.Tensor], dict[str, torch.Tensor]]:
    """The tensors that have no name, in order, and those that have one."""
    positional, named, generator = [], dict[str, torch.Tensor](), torch.Generator().manual_seed(0)
    for spec in specs:
        name, _, source = ("", "", spec) if "=" not in spec or Path(spec).is_file() else spec.partition("=")
        tensors = _read(source, generator)
        if name and name not in tensors and len(tensors) != 1:
            raise click.UsageError(f"{source} holds {list(tensors)}, and none of them is '{name}'")
        for key, tensor in ({name: tensors.get(name, next(iter(tensors.values())))} if name else tensors).items():
            if key in named:
                raise click.UsageError(f"the input '{key}' is given twice")
            if key and (name or not _UNNAMED.fullmatch(key)):
                named[key] = tensor
            else:
                positional.append(tensor)
    return positional, named


def _read(source: str, generator: torch.Generator) -> dict[str, torch.Tensor]:
    path = Path(source).expanduser()
    if not path.exists() and (described := _SHAPE.fullmatch(source)):
        return {"": _made_up(described, generator)}
    if not path.is_file():
        raise click.UsageError(f"'{source}' is neither a file nor a shape such as 1x3x224x224 or 2x16:int64")
    if path.suffix.lower() == ".safetensors":
        file = TensorFile(path)
        return {name: file.read(name).clone() for name in file.names}
    try:
        with path.open("rb") as stream:
            if not stream.peek().startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
                raise ValueError("it does not start as one does")
            loaded = np.load(stream, allow_pickle=False)
            if not isinstance(loaded, np.ndarray) and not all(n.endswith(".npy") for n in loaded.zip.namelist()):
                raise ValueError("it is another kind of zip archive, as a .pt file is")
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else {name: loaded[name] for name in loaded.files}
        return {name: to_tensor(x.astype(DType(x.dtype.name).numpy, order="C")) for name, x in arrays.items()}
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        kinds = "a whole .npy or .npz file of numbers, nor named .safetensors"
        raise LoadError(f"{path} is not {kinds} ({error})") from error


def _made_up(described: re.Match[str], generator: torch.Generator) -> torch.Tensor:
    """Integers are 0 or 1, which are valid as indices, as token ids and as a mask."""
    shape, name = list(map(int, re.findall(r"\d+", described["shape"]))), described["dtype"] or "float32"
    if name not in _DTYPES:
        raise click.UsageError(f"unknown element type '{name}'; the types are {', '.join(d.value for d in DType)}")
    dtype = _DTYPES[name]
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, generator=generator, dtype=dtype if dtype.is_complex else None).to(dtype)
    return torch.randint(2, shape, generator=generator).to(dtype)


def with_inputs(case: Case, specs: Sequence[str], dynamic: Sequence[str]) -> Case:
    """The command line's inputs take the place of the case's own, and so do its dynamic dimensions."""
    if specs:
        positional, named = read_inputs(specs)
        case = dataclasses.replace(case, args=tuple(positional), kwargs=named)
    if is_onnx(case.model):
        return dataclasses.replace(case, dynamic_shapes=dict(map(_fixed_dimension, dynamic)) or case.dynamic_shapes)
    if isinstance(case.model, ExportedProgram | Mapping):
        if dynamic:
            raise click.UsageError("an exported program's sizes are fixed; give dynamic_shapes to torch.export")
        return case
    try:
        signature = inspect.signature(getattr(case.model, "forward", case.model))
    except ValueError:  # PyTorch's built-in functions have none
        signature = inspect.signature(lambda *args, **kwargs: None)
    try:
        signature.bind(*case.args, **case.kwargs)
    except TypeError as error:
        raise click.UsageError(f"the inputs do not fit the model: {error}; give each with --input") from None
    if not dynamic:
        return case
    names = [p.name for p in signature.parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"args[{position}]" for position in range(len(names), len(case.args))]
    given = {**dict(zip(names, case.args, strict=False)), **case.kwargs}
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    return dataclasses.replace(case, dynamic_shapes=_dynamic_shapes(dynamic, tensors))


def _fixed_dimension(spec: str) -> tuple[str, Any]:
    """An ONNX model's dimensions are dynamic already, and have names."""
    name, _, size = spec.rpartition("=")
    if (
        not name
        or not (match := re.fullmatch(r"(\d+)(?:\.\.(\d+))?", size))
        or int(match[2] or 1 + int(match[1])) <= int(match[1])
    ):
        raise click.UsageError(f"for an ONNX model, --dynamic is NAME=SIZE or NAME=MIN..MAX, and {spec} is neither")
    return name, Dim(re.sub(r"\W|^(?=\d)", "_", name), min=int(match[1]), max=int(match[2])) if match[2] else int(size)


def _dynamic_shapes(specs: Sequence[str], tensors: Mapping[str, torch.Tensor]) -> ShapesCollection:
    parsed = []
    for spec in specs:
        if not (match := _DYNAMIC.fullmatch(spec)):
            raise click.UsageError(f"--dynamic {spec} is not [INPUT:]AXIS[=NAME[:MIN..MAX]], as x:0=batch:1..64 is")
        parsed.append(match)
    dimensions = _named_dimensions(parsed)
    axes: dict[int, dict[int, Any]] = {}
    for match in parsed:
        axis = int(match["axis"])
        chosen = {n: t for n, t in tensors.items() if match["input"] in (None, n) and -t.ndim <= axis < t.ndim}
        if not chosen:
            listed = ", ".join(f"{name}{list(tensor.shape)}" for name, tensor in tensors.items())
            raise click.UsageError(f"--dynamic {match[0]} fits no input; the inputs are {listed}")
        for name, tensor in chosen.items():
            if tensor.shape[axis] < 2:
                raise click.UsageError(
                    f"PyTorch fixes a size of {tensor.shape[axis]}, so the example for '{name}' needs at least 2 "
                    f"along axis {axis}; the module will still take 1"
                )
            axes.setdefault(id(tensor), {})[axis % tensor.ndim] = dimensions.get(match["name"], Dim.DYNAMIC)
    shapes = ShapesCollection()
    for tensor in (tensor for tensor in tensors.values() if id(tensor) in axes):
        shapes[tensor] = axes[id(tensor)]
    return shapes


def _named_dimensions(parsed: Sequence[re.Match[str]]) -> dict[str, Any]:
    ranges: dict[str, dict[str, int]] = {}
    for match in (match for match in parsed if match["name"]):
        limits = ranges.setdefault(match["name"], {})
        for end in (end for end in ("min", "max") if match[end]):
            if limits.setdefault(end, int(match[end])) != int(match[end]):
                raise click.UsageError(f"the dimension '{match['name']}' is given two ranges")
        if limits.get("min", 0) >= limits.get("max", float("inf")):
            raise click.UsageError(f"the range of '{match['name']}' must hold at least two sizes")
    return {name: Dim(name, **limits) for name, limits in ranges.items()}
