"""Finds the tensors of a safetensors checkpoint: a file, the index of its shards, or a folder."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchlower.errors import LoadError
from torchlower.serialization.files import TensorFile, read_json
from torchlower.serialization.transformers_names import converted

_USUAL_NAMES = ("model.safetensors", "model.safetensors.index.json")  # in the order in which Transformers looks


@dataclass(frozen=True)
class Stored:
    """One tensor of a checkpoint, not yet read."""

    blank: Callable[[], torch.Tensor]
    read: Callable[[], torch.Tensor]
    place: tuple[TensorFile, str] | None = None  # unless it is computed, or from a state dict
    is_quantized: bool = False  # by the word of the folder's config.json


def listing(names: Iterable[str], shown: int = 5) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(map(repr, names[:shown])) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def stored_in(path: Path) -> dict[str, Stored]:
    """Beside a config.json of Transformers, tensors also go by the names and layouts that it would load them with."""
    config = _config(path if path.is_dir() else path.parent)
    is_quantized, stored = bool(config.get("quantization_config")), dict[str, Stored]()
    for file in map(TensorFile, _files(path, config)):
        for name in file.names:
            if name in stored:
                raise LoadError(f"several files in {path} hold '{name}'; name the one that you mean")
            blank, read = functools.partial(file.blank, name), functools.partial(file.read, name)
            stored[name] = Stored(blank, read, (file, name), is_quantized)
    renamed, computed = converted(config, {name: (each.blank, each.read) for name, each in stored.items()})
    others = {name: Stored(blank, read, None, is_quantized) for name, (blank, read) in computed.items()}
    return stored | {name: stored[old] for name, old in renamed.items()} | others


def _config(folder: Path) -> dict[str, Any]:
    try:
        return dict(read_json(folder / "config.json"))
    except (OSError, ValueError):  # there is none, or it is some other program's
        return {}


def _files(path: Path, config: Mapping[str, Any]) -> list[Path]:
    if path.is_dir():
        visible = sorted(each for each in path.iterdir() if not each.name.startswith("._"))  # macOS leaves those
        named = [path / Path(str(config["transformers_weights"])).name] if "transformers_weights" in config else []
        indexes = [each for each in visible if each.name.endswith(".safetensors.index.json")]
        chosen = named + [path / name for name in _USUAL_NAMES if path / name in visible]
        if chosen or len(indexes) == 1:
            return _files((chosen or indexes)[0], config)
        if files := [each for each in visible if each.suffix == ".safetensors"]:
            return files
        raise LoadError(f"the folder {path} holds no .safetensors file")
    if path.suffix.lower() != ".json":
        return [path]
    try:
        files = [path.parent / name for name in sorted(set(read_json(path)["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        reason = "it has no 'weight_map'" if isinstance(error, KeyError) else error
        raise LoadError(f"{path} is not the index of a sharded checkpoint ({reason})") from error
    if absent := [shard.name for shard in files if not shard.is_file()]:
        raise LoadError(f"{path} lists shards that are not beside it: {listing(absent)}")
    return files


def find_names(
    wanted: Sequence[Sequence[str]], required: Sequence[int], available: Mapping[str, Any]
) -> list[list[str]]:
    """For each tensor, those of its names that are held. All the `required` ones decide on a prefix, if one is due."""
    prefixes = _renaming([wanted[at] for at in required], available)
    return [_find(names, available, *prefixes) for names in wanted]


def _renaming(wanted: Sequence[Sequence[str]], available: Mapping[str, Any]) -> tuple[str, str]:
    """Our prefix and the checkpoint's, where a wrapper or a missing head gives every name another beginning."""
    if not wanted or any(name in available for names in wanted for name in names):
        return "", ""
    candidates = set()
    for name in wanted[0]:
        for cut in (0, *(at + 1 for at, letter in enumerate(name) if letter == ".")):
            endings = (key for key in available if f".{key}".endswith(f".{name[cut:]}"))
            candidates |= {(name[:cut], key.removesuffix(name[cut:])) for key in endings}
    fits = {
        tuple(id(available[keys[0]]) for keys in found): prefixes
        for prefixes in sorted(candidates, reverse=True)
        if all(found := [_find(names, available, *prefixes) for names in wanted])
    }
    return next(iter(fits.values())) if len(fits) == 1 else ("", "")


def _find(names: Sequence[str], available: Mapping[str, Any], ours: str, theirs: str) -> list[str]:
    renamed = [theirs + name.removeprefix(ours) for name in names if name.startswith(ours)]
    return [key for key in dict.fromkeys((*names, *renamed)) if key in available]


def refuse_widening(name: str, dtype: torch.dtype, stored: Mapping[str, Stored], used: Iterable[str]) -> None:
    """An 8-bit weight is only a part of its value if the checkpoint has scales that the model does not take."""
    found = stored[name].blank().dtype
    if found == dtype or not dtype.is_floating_point or found.itemsize > 1:
        return
    taken = {id(stored[key]) for key in used}
    scales = [key for key, each in stored.items() if "scale" in key.lower() and id(each) not in taken]
    if scales or stored[name].is_quantized:
        evidence = f"has scales such as '{scales[0]}'" if scales else "has a quantization_config"
        raise LoadError(
            f"'{name}' is {found} in the checkpoint, which {evidence}, but the model takes a plain {dtype}; "
            "dequantize the checkpoint first"
        )
