"""The name of a built model, and the folder that appears whole or not at all."""

import contextlib
import ctypes
import keyword
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torchlower.building.loader import MANIFEST
from torchlower.errors import LoweringError
from torchlower.runtime.interrupts import Uninterrupted

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,99}")
_WORKING_DIRECTORY, _EXCHANGE = -100, 2


def _is_taken(name: str) -> bool:
    """By Python, by what the loader imports, or by the C library, which has `timer_create`."""
    in_libc = any(hasattr(ctypes.CDLL(None), f"{name}_{verb}") for verb in ("create", "destroy", "free", "reset"))
    return in_libc or keyword.iskeyword(name) or name in {*sys.stdlib_module_names, "numpy", "torchlower"}


def model_name(folder: Path, given: str | None) -> str:
    """It names the files, the Python package and the C functions. By default it follows from the folder's."""
    if given is None:
        name = re.sub(r"[^A-Za-z0-9_]+", "_", folder.name).strip("_")[:90]
        return name if _NAME.fullmatch(name) and not _is_taken(name) else f"model_{name}".rstrip("_")
    if not (isinstance(given, str) and _NAME.fullmatch(given)):
        raise LoweringError(f"name must be a letter and then letters, digits or underscores, not {given!r}", "options")
    if _is_taken(given):
        raise LoweringError(f"the name '{given}' is taken by Python or by the C library; choose another", "options")
    return given


def _own_files(folder: Path) -> set[str]:
    """Those of an earlier build, which may be damaged."""
    names = [path.stem for path in folder.glob("*.weights") if (folder / f"lib{path.stem}.so").exists()]
    files = {each for name in names for each in (f"lib{name}.so", *(name + x for x in (".o", ".h", ".py", ".weights")))}
    return files and {*files, MANIFEST, "__init__.py", "__pycache__"}


def check_destination(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and (_own_files(folder) or not any(folder.iterdir()))):
        reason = f"{folder} exists, and is neither an empty folder nor an earlier build; name another"
        raise LoweringError(reason, "options")


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Gives a folder to fill and one for scratch. The first then replaces `folder`, and keeps what users put there."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".torchlower-", dir=folder.parent) as temporary:
        scratch, draft = Path(temporary), Path(temporary, "draft")
        draft.mkdir()
        yield draft, scratch
        for path in draft.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        check_destination(folder)
        with Uninterrupted():
            _replace(folder, draft) if folder.exists() else draft.rename(folder)


def _replace(folder: Path, draft: Path) -> None:
    own = _own_files(folder)
    if taken := [path.name for path in draft.iterdir() if path.name not in own and (folder / path.name).exists()]:
        raise LoweringError(f"the build would replace {folder / taken[0]}, which is not part of one", "options")
    is_current = folder.samefile(os.curdir)
    shutil.copytree(
        folder, draft, symlinks=True, ignore=lambda at, _: own if Path(at) == folder else (), dirs_exist_ok=True
    )
    paths = _WORKING_DIRECTORY, os.fsencode(draft), _WORKING_DIRECTORY, os.fsencode(folder)
    if ctypes.CDLL(None).renameat2(*paths, _EXCHANGE):  # network file systems cannot exchange
        old = folder.rename(draft.with_name("old"))
        try:
            draft.rename(folder)
        except OSError:
            old.rename(folder)
            raise
    if is_current:
        os.chdir(folder)
