"""A folder of tensors that several processes write in pieces, and that any number of processes can read."""

import contextlib
import json
import math
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from torchlower.engines.sharded_tensor import Box, ShardedTensor
from torchlower.errors import LoadError
from torchlower.serialization.saving import replacing
from torchlower.serialization.weights import open_safetensors, shards

MANIFEST, _KIND, _FORMAT = "checkpoint.json", "torchlower checkpoint", 1
_STARTS = "torchlower.starts"  # in a file's metadata: where each of its tensors begins in the whole one
_PIECE = re.compile(r"piece-[0-9a-f]{8}-\d+\.safetensors")


def write(folder: Path, tensors: Mapping[str, torch.Tensor], description: Mapping[str, Any], mesh: Any) -> None:
    """The manifest is replaced last, and alone says which files count. `mesh` is `None` in a single process."""
    rank, everyone = (mesh.rank, mesh.from_everyone) if mesh else (0, lambda numbers: [numbers])
    tokens = [token for (token,) in everyone([secrets.randbits(31)])]
    files = [f"piece-{tokens[0]:08x}-{at}.safetensors" for at in range(len(tokens))]
    manifest = {"kind": _KIND, "format": _FORMAT, "files": files, **description}
    manifest["shapes"] = {name: list(tensor.shape) for name, tensor in tensors.items()}
    with contextlib.ExitStack() as cleanup:
        with _together(everyone):
            folder.mkdir(parents=True, exist_ok=True)
            if rank == 0:
                _lock(folder, cleanup)
            if (folder / MANIFEST).exists() and _KIND.encode() not in (folder / MANIFEST).read_bytes():
                raise FileExistsError(f"{folder / MANIFEST} was not written by torchlower; choose another folder")
            _write_own(folder / files[rank], tensors, rank)
        with _together(everyone):
            if rank == 0:
                _publish(folder, manifest)


def _lock(folder: Path, cleanup: contextlib.ExitStack) -> None:
    """Processes that are not joined may save at once, and each would clear away the other's piece."""
    with contextlib.suppress(ImportError, OSError):  # not every system or file system has such locks
        import fcntl

        descriptor = os.open(folder, os.O_RDONLY)
        cleanup.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def _publish(folder: Path, manifest: Mapping[str, Any]) -> None:
    if not all((folder / name).exists() for name in manifest["files"]):
        raise OSError(f"the processes do not share the folder {folder}")
    with replacing(folder / MANIFEST) as draft:
        draft.write_text(json.dumps(manifest), encoding="utf-8")
    for path in folder.iterdir():
        if _PIECE.fullmatch(path.name) and path.name not in manifest["files"]:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def _together(everyone: Any) -> Iterator[None]:
    """Waits for all processes, and fails in each if the block failed in any."""
    try:
        yield
    except Exception:
        everyone([1])
        raise
    if failed := [rank for rank, (status,) in enumerate(everyone([0])) if status]:
        raise OSError(f"process {failed[0]} could not write its part of the checkpoint; the older one is untouched")


def _write_own(path: Path, tensors: Mapping[str, torch.Tensor], rank: int) -> None:
    parts, starts = {}, {}
    for name, tensor in tensors.items():
        if isinstance(tensor, ShardedTensor):
            if tensor.parts.mesh.is_first_holder(tensor.parts.split):
                parts[name], starts[name] = tensor.parts.read().cpu(), [span.start for span in tensor.parts.box]
        elif rank == 0:
            parts[name] = tensor.detach().cpu().resolve_conj().contiguous()
    storages: set[int] = set()
    for name, part in parts.items():  # the library refuses tensors that share memory
        parts[name] = part.clone() if part.untyped_storage().data_ptr() in storages else part
        storages.add(part.untyped_storage().data_ptr())
    with replacing(path) as draft:
        mode = draft.stat().st_mode
        safetensors.torch.save_file(parts, draft, {"format": "pt", _STARTS: json.dumps(starts)})
        draft.chmod(mode)


class Stored:
    """Such a folder, or any safetensors checkpoint."""

    def __init__(self, path: Path) -> None:
        path = path.parent if path.name == MANIFEST else path
        self.description = _read_manifest(path / MANIFEST) if (path / MANIFEST).is_file() else {}
        if path.is_dir() and not self.description and any(_PIECE.fullmatch(each.name) for each in path.iterdir()):
            raise LoadError(f"{path} holds a checkpoint that was never finished")
        files = [path / Path(name).name for name in self.description["files"]] if self.description else shards(path)
        self.shapes = {name: tuple(shape) for name, shape in self.description.get("shapes", {}).items()}
        self._pieces: dict[str, list[tuple[Any, list[int]]]] = {}
        for each in files:
            if self.description and not each.is_file():
                raise LoadError(f"the checkpoint {path} lacks its file {each.name}")
            file = open_safetensors(each)
            starts = json.loads((file.metadata() or {}).get(_STARTS, "{}"))
            for name in file.keys():  # noqa: SIM118  (it is not a mapping)
                shape = self.shapes.setdefault(name, tuple(file.get_slice(name).get_shape()))
                self._pieces.setdefault(name, []).append((file, starts.get(name, [0] * len(shape))))

    def read(self, name: str, box: Box | None = None) -> torch.Tensor:
        """Only the bytes of the box are read."""
        box = box or tuple(slice(0, size) for size in self.shapes[name])
        result, filled = None, 0
        for file, starts in self._pieces.get(name, ()):
            piece = file.get_slice(name)
            spans = zip(box, starts, piece.get_shape(), strict=True)
            shared = [range(max(want.start, at), min(want.stop, at + size)) for want, at, size in spans]
            if all(shared) or not math.prod(self.shapes[name]):
                here = tuple(slice(r.start - at, r.stop - at) for r, at in zip(shared, starts, strict=True))
                values = piece[here] if shared and all(shared) else file.get_tensor(name)
                result = values.new_empty([span.stop - span.start for span in box]) if result is None else result
                result[tuple(slice(r.start - b.start, r.stop - b.start) for r, b in zip(shared, box, strict=True))] = (
                    values
                )
                filled += values.numel()
        if result is None or filled != result.numel():
            raise LoadError(f"the checkpoint is damaged: its pieces of '{name}' do not make up the whole")
        return result


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(path.read_bytes())
        kind, version = manifest["kind"], int(manifest["format"])
        if kind == _KIND and version <= _FORMAT:
            manifest["files"] = list(map(str, manifest["files"]))
            manifest["shapes"] = {name: list(map(int, shape)) for name, shape in manifest["shapes"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise LoadError(f"{path} is truncated, or is not a torchlower checkpoint ({error!r})") from error
    if kind != _KIND:
        raise LoadError(f"{path} is not a torchlower checkpoint")
    if version > _FORMAT:
        raise LoadError(f"{path} has format {version}, and this torchlower reads up to {_FORMAT}; upgrade torchlower")
    return dict(manifest)
