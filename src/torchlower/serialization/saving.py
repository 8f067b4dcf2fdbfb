"""`Module.save`."""

import base64
import contextlib
import os
import secrets
import shutil
import zlib
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from torchlower.errors import LoadError
from torchlower.serialization import envelope
from torchlower.serialization.record import ModuleRecord
from torchlower.serialization.schema import encode_signature, encode_type
from torchlower.serialization.weights import Tensors, open_safetensors
from torchlower.tensors import lacks_values

SAVED_OPTIONS = ("assertions", "narrow_f64")
STAMP = "torchlower.checksum"  # in a weights file's metadata; it pairs the file with its text


def weights_path(path: Path) -> Path:
    return path.with_name(f"{path.name.removesuffix('.mlir')}.safetensors")


def save(record: ModuleRecord, path: str | os.PathLike[str]) -> None:
    """Neither file replaces an older one until both are whole."""
    path = Path(path)
    if not has_external_values(record):
        with replacing(path) as draft:
            _write(draft, self_contained(record))
        return
    keys, stored = _stored(record.tensors)
    beside, stamp = weights_path(path), _checksum(stored)
    if beside.exists() and not _is_ours(beside):
        raise FileExistsError(f"the weights would replace {beside}, which `save` did not write; choose another name")
    with replacing(path) as draft, replacing(beside) as weights_draft:
        _write(draft, _chunks(record, keys, {"file": beside.name, "checksum": stamp}))
        mode = weights_draft.stat().st_mode
        safetensors.torch.save_file(stored, weights_draft, {"format": "pt", STAMP: stamp})
        weights_draft.chmod(mode)  # the library makes a file that only its owner can read


def self_contained(record: ModuleRecord) -> Iterator[str]:
    """The file's text, with whatever values its weights and state have inside it."""
    keys, stored = _stored(record.tensors)
    packed = base64.b64encode(zlib.compress(safetensors.torch.save(stored), 1)).decode("ascii")
    return _chunks(record, keys, {"embedded": packed} if stored else {})


def has_external_values(record: ModuleRecord) -> bool:
    weights = [(f, slot) for f, s in record.signatures.items() for slot in s.arguments if slot.kind == "weight"]
    absent = [slot for f, slot in weights if lacks_values(record.tensors[f][slot.name])]
    # All that a model on the meta device has is the few buffers that checkpoints leave out.
    return any(slot.checkpoint_names or not absent for _, slot in weights if slot not in absent)


def _chunks(record: ModuleRecord, keys: Mapping[str, Any], values: Mapping[str, str]) -> Iterator[str]:
    functions = []
    for name, signature in record.signatures.items():
        entry = record.entries[name]
        function = {"name": name, "signature": encode_signature(signature), "tensors": keys[name]}
        function["argument_types"] = list(map(encode_type, entry.arguments))
        function["result_types"] = list(map(encode_type, entry.results))
        functions.append({**function, "checks": entry.checks, "failures": entry.failures})
    options = {name: getattr(record.options, name) for name in SAVED_OPTIONS}
    description = {"target": record.options.target, "options": options, "functions": functions, "values": values}
    return envelope.wrap(record.text.chunks(), description)


def _identity(tensor: torch.Tensor) -> Hashable:
    if lacks_values(tensor) or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _stored(tensors: Tensors) -> tuple[dict[str, dict[str, str]], dict[str, torch.Tensor]]:
    """Each function's key for each slot, and the value for each key. Functions that share a tensor share its key."""
    key_of: dict[Hashable, str] = {}
    taken, storages, stored = set(), set(), {}
    for function, held in tensors.items():
        for name, tensor in held.items():
            if _identity(tensor) in key_of:
                continue
            key = key_of[_identity(tensor)] = f"{function}/{name}" if name in taken else name
            taken.add(key)
            if not lacks_values(tensor):
                value = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
                value = torch.view_as_real(value) if value.is_complex() else value
                stored[key] = value.clone() if value.untyped_storage().data_ptr() in storages else value
                storages.add(value.untyped_storage().data_ptr())
    return {f: {name: key_of[_identity(t)] for name, t in held.items()} for f, held in tensors.items()}, stored


def _checksum(stored: Mapping[str, torch.Tensor]) -> str:
    checksum = 0
    for key, tensor in stored.items():
        data = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
        checksum = zlib.crc32(data, zlib.crc32(key.encode(), checksum))
    return f"{checksum:08x}"


def _is_ours(path: Path) -> bool:
    try:
        return STAMP in (open_safetensors(path).metadata() or {})
    except LoadError:  # a truncated one still has its header
        with path.open("rb") as file:
            return STAMP.encode() in file.read(256)


def _write(path: Path, chunks: Iterator[str]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(chunks)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An empty file that takes the place of `path` if the block ends well."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file in it")
    if path.exists() and not path.is_file():  # a pipe or a device
        yield path
        return
    final = path.resolve()
    draft = final.with_name(f".torchlower-{secrets.token_hex(8)}.tmp")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    try:
        if final.exists():
            shutil.copymode(final, draft)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file)
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)
