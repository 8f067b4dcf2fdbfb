"""The comments around a saved module's MLIR: a first line with the format, and a description at the end."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torchlower.errors import LoadError

FORMAT = 1

_OPENING = "// torchlower module, format "
_DESCRIPTION = "// torchlower description: "
_CLOSING = "// end of torchlower module"
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # what Windows PowerShell's `>` writes
_OTHER_FILES = {b"ML\xefR": "MLIR bytecode", b"PK\x03\x04": "a zip archive, as a .pt2 file is"}
_PEEK = 1 << 16  # bytes read to tell what a file is


def wrap(text: Iterable[str], description: Any) -> Iterator[str]:
    yield f"{_OPENING}{FORMAT}\n"
    yield from text
    yield f"\n{_DESCRIPTION}{json.dumps(description, separators=(',', ':'))}\n{_CLOSING}\n"


def encoding_of(head: bytes) -> str:
    return "utf-16" if head.startswith(_WIDE_MARKS) else "utf-8-sig"


def unwrap(path: Path) -> tuple[str, Any]:
    """The MLIR text and the description."""
    with path.open("rb") as file:
        head = file.read(_PEEK)
        encoding = encoding_of(head)
        _check_format(path, head, head.decode(encoding, errors="replace"))
        content = (head + file.read()).decode(encoding, errors="replace")  # only an added comment is not ASCII
    if "\r" in content:
        content = re.sub(r"\r*\n|\r", "\n", content)
    end = content.rfind(_DESCRIPTION)
    described, closing, _ = content[max(end, 0) + len(_DESCRIPTION) :].partition(_CLOSING)
    if end < 0 or not closing:
        raise LoadError(f"{path} is truncated: its last line, '{_CLOSING}', is missing")
    try:
        description = json.loads(described)
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is damaged: its description is not JSON ({error})") from error
    start = content.index("\n", content.index(_OPENING)) + 1
    return content[start:end].removesuffix("\n"), description


def _check_format(path: Path, data: bytes, head: str) -> None:
    if found := re.search(rf"^[\s\ufeff]*{_OPENING}(\d+)", head, re.MULTILINE):
        if int(found[1]) != FORMAT:
            remedy = "; upgrade torchlower to load it" if int(found[1]) > FORMAT else ""
            raise LoadError(f"{path} has format {found[1]}, and this torchlower reads format {FORMAT}{remedy}")
        return
    if _OPENING.startswith(head.strip()):
        raise LoadError(f"{path} is {'truncated' if head.strip() else 'empty'}")
    kind = next((f": it is {kind}" for magic, kind in _OTHER_FILES.items() if data.startswith(magic)), "")
    if not kind and "func.func" in head:
        kind = ": it is MLIR with no signature. `str(module)` has none, and MLIR tools drop the comments that hold it"
    raise LoadError(f"{path} is not a module that `Module.save` wrote{kind}")
