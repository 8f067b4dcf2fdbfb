"""Gives a module's weights their values from safetensors files."""

import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import safetensors
import torch

from torchlower.errors import LoadError
from torchlower.signature import Signature, Slot
from torchlower.tensors import TORCH_DTYPES

Checkpoint: TypeAlias = str | os.PathLike[str] | Mapping[str, torch.Tensor] | Sequence["Checkpoint"]
Readers: TypeAlias = dict[str, Callable[[], torch.Tensor]]
Tensors: TypeAlias = Mapping[str, Mapping[str, torch.Tensor]]  # by function, then by slot name

_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


def open_safetensors(path: Path) -> Any:
    path.open("rb").close()  # the library's errors for a missing or unreadable file do not name it
    try:
        return safetensors.safe_open(path, framework="pt")
    except (safetensors.SafetensorError, OSError) as error:
        hint = "; pickles are never opened, so load it yourself and pass the state dict" * (path.suffix in _PICKLES)
        raise LoadError(f"{path} is truncated or not a safetensors file ({error}){hint}") from error


def shards(path: Path) -> list[Path]:
    if path.is_dir():
        indexes, files = sorted(path.glob("*.safetensors.index.json")), sorted(path.glob("*.safetensors"))
        if len(indexes) == 1:
            return shards(indexes[0])
        if not files:
            raise LoadError(f"the folder {path} holds no .safetensors file")
        return [path / "model.safetensors"] if path / "model.safetensors" in files else files
    if path.suffix.lower() != ".json":
        return [path]
    try:
        files = [path.parent / name for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise LoadError(f"{path} is not the index of a sharded checkpoint ({error!r})") from error
    if absent := [shard.name for shard in files if not shard.is_file()]:
        raise LoadError(f"{path} lists shards that are not beside it: {listing(absent)}")
    return files


def _readers(checkpoint: Checkpoint) -> Readers:
    """How to read each tensor, so that only those in use are read. In a list, later items win."""
    if isinstance(checkpoint, Mapping):
        return {name: functools.partial(torch.as_tensor, tensor) for name, tensor in checkpoint.items()}
    if not isinstance(checkpoint, str | os.PathLike):
        return {name: reader for part in checkpoint for name, reader in _readers(part).items()}
    readers: Readers = {}
    for shard in shards(Path(checkpoint)):
        file = open_safetensors(shard)
        for name in file.keys():  # noqa: SIM118  (it is not a mapping)
            if name in readers:
                raise LoadError(f"several files in {checkpoint} hold '{name}'; name the one that you mean")
            readers[name] = functools.partial(file.get_tensor, name)
    return readers


def listing(names: Iterable[str], shown: int = 5) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(map(repr, names[:shown])) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def conformed(tensor: torch.Tensor, slot: Slot) -> torch.Tensor:
    """A copy of the slot's type, in memory that is aligned for the engines. Floats convert, as in `load_state_dict`."""
    dtype = TORCH_DTYPES[slot.type.dtype]
    if dtype.is_complex and tensor.dtype == dtype.to_real() and tensor.shape == (*slot.type.shape, 2):
        tensor = torch.view_as_complex(tensor.contiguous())
    converts = tensor.dtype == dtype or (tensor.is_floating_point() and dtype.is_floating_point)
    if tensor.shape != slot.type.shape or not converts or tensor.is_meta:
        given = f"{tensor.dtype}{list(tensor.shape)}" + " on the meta device" * tensor.is_meta
        raise LoadError(f"'{slot.name}' must be {dtype}{list(slot.type.shape)}, but the checkpoint has {given}")
    return torch.empty(tensor.shape, dtype=dtype).copy_(tensor.detach())


def _renaming(wanted: Sequence[Sequence[str]], readers: Readers) -> tuple[str, str]:
    """Our prefix and the checkpoint's, where a wrapper or a missing head gives every name another beginning."""
    if not wanted or any(name in readers for names in wanted for name in names):
        return "", ""
    candidates = set()
    for name in wanted[0]:
        for cut in (0, *(at + 1 for at, letter in enumerate(name) if letter == ".")):
            endings = (key for key in readers if f".{key}".endswith(f".{name[cut:]}"))
            candidates |= {(name[:cut], key.removesuffix(name[cut:])) for key in endings}
    fits = {
        keys: prefixes
        for prefixes in sorted(candidates, reverse=True)
        if all(keys := tuple(_find(names, readers, *prefixes) for names in wanted))
    }
    return next(iter(fits.values())) if len(fits) == 1 else ("", "")


def _find(names: Sequence[str], readers: Readers, ours: str, theirs: str) -> str | None:
    renamed = [theirs + name.removeprefix(ours) for name in names if name.startswith(ours)]
    return next((key for key in (*names, *renamed) if key in readers), None)


def with_checkpoint(signatures: Mapping[str, Signature], tensors: Tensors, checkpoint: Checkpoint) -> Tensors:
    """Every weight that a state dict holds must be in the checkpoint, so that no two models are ever mixed."""
    readers, slots = _readers(checkpoint), dict[int, list[Slot]]()
    values = {id(tensor): tensor for held in tensors.values() for tensor in held.values()}
    for function, signature in signatures.items():
        for slot in signature.arguments:
            if slot.kind in ("weight", "state"):
                slots.setdefault(id(tensors[function][slot.name]), []).append(slot)
    names = {key: [name for s in same for name in (s.name, *s.checkpoint_names)] for key, same in slots.items()}
    persistent = [key for key, same in slots.items() if any(s.kind == "weight" and s.checkpoint_names for s in same)]
    prefixes = _renaming([names[key] for key in persistent], readers)
    found = {key: _find(names[key], readers, *prefixes) for key in slots}
    if absent := [slots[key][0] for key in slots if not found[key] and (key in persistent or values[key].is_meta)]:
        reason = f"the checkpoint lacks {listing(slot.name for slot in absent)}; it has {listing(readers, 3)}"
        if not any(slot.checkpoint_names for slot in absent):
            reason += ". No state dict holds such a tensor, so add its value: weights=[checkpoint, {name: tensor}]"
        raise LoadError(reason)
    claimed: dict[str, int] = {}
    for key, name in found.items():
        if name is not None:
            if claimed.setdefault(name, key) != key:
                raise LoadError(f"the functions have different tensors named '{name}', and a checkpoint holds one")
            values[key] = conformed(readers[name](), slots[key][0])
    return {function: {name: values[id(t)] for name, t in held.items()} for function, held in tensors.items()}


def require_values(tensors: Tensors) -> None:
    if absent := [name for held in tensors.values() for name, tensor in held.items() if tensor.is_meta]:
        raise LoadError(
            f"{listing(absent)} had no values when lowered, being on the meta device; "
            "give a checkpoint as `weights=` to `load` or `compile`, or as `--weights` to the command"
        )
