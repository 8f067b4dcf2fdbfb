"""MLIR text whose constants and locations are rendered only on demand."""

import binascii
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from torchlower.errors import Location
from torchlower.ir import DType

Piece: TypeAlias = str | np.ndarray | Location

_HEX_BLOCK = 1 << 22  # bytes rendered at a time, so that writing a file never holds a whole weight as text
_LISTED = 16  # up to this many elements are printed as numbers


def quote(text: str) -> str:
    """An MLIR string literal that holds any text."""
    escaped = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in text.encode(errors="replace"))
    return f'"{"".join(escaped)}"'


def symbol(name: str) -> str:
    return f"@{name}" if re.fullmatch(r"[A-Za-z_][\w$.]*", name, re.ASCII) else f"@{quote(name)}"


def literal(number: object, dtype: DType) -> str:
    """One element as MLIR reads it back exactly."""
    array = np.asarray(number).astype(dtype.numpy)
    if dtype.is_bool:
        return "true" if array else "false"
    if dtype.is_complex:
        return f"({literal(array.real, dtype.real)},{literal(array.imag, dtype.real)})"
    if dtype.is_integer:
        return str(int(array))
    if not np.isfinite(float(array)):
        return f"0x{int(array.view(f'u{array.itemsize}')):0{2 * array.itemsize}X}"
    return np.format_float_scientific(array.astype(dtype.compute.numpy).flat[0], unique=True, trim="0")


def _nested(array: np.ndarray, dtype: DType) -> str:
    if array.ndim == 0:
        return literal(array, dtype)
    return f"[{', '.join(_nested(np.asarray(row), dtype) for row in array)}]"


def _dense(array: np.ndarray) -> Iterator[str]:
    dtype = DType.of(array)
    if array.size <= 1:
        yield f"dense<{literal(array.reshape(()), dtype) if array.size else ''}>"
    elif dtype.is_bool:  # MLIR builds disagree on how hex packs bits
        yield f"dense<{str(array.tolist()).lower()}>"
    elif array.size <= _LISTED:
        yield f"dense<{_nested(array, dtype)}>"
    else:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        yield 'dense<"0x'
        for start in range(0, data.size, _HEX_BLOCK):
            yield binascii.hexlify(data[start : start + _HEX_BLOCK].data).decode("ascii")
        yield '">'


def _location(location: Location) -> str:
    place = f"{quote(location.file)}:{location.line}:0" if location.file else "unknown"
    name = "/".join(part for part in (location.module_path, location.operator) if part)
    return f" loc({quote(name)}({place}))" if name else f" loc({place})"


@dataclass(frozen=True)
class Hazard:
    """A place where plain text would meet an engine's known fault, which the default text works around."""

    engine: str
    fault: str
    location: Location


@dataclass
class Text:
    """Pieces of text. An array stands for its `dense<...>` attribute, and a location for its ` loc(...)`."""

    pieces: list[Piece] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)

    def extend(self, pieces: Iterable[Piece]) -> None:
        self.pieces.extend(pieces)

    def chunks(self, large_elements_limit: int | None = None, locations: bool = False) -> Iterator[str]:
        for piece in self.pieces:
            if isinstance(piece, str):
                yield piece
            elif isinstance(piece, Location):
                if locations:
                    yield _location(piece)
            elif large_elements_limit is not None and piece.size > max(large_elements_limit, 1):
                yield "dense_resource<__elided__>"
            else:
                yield from _dense(piece)

    def __str__(self) -> str:
        text = ""
        for chunk in self.chunks():
            text += chunk  # grows in place, where a join would hold every weight's text twice
        return text
