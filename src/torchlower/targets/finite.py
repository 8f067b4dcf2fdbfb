"""Replaces the infinities in a module's text, for hardware that has none."""

import re
from dataclasses import replace

import ml_dtypes
import numpy as np

from torchlower.ir import DType
from torchlower.targets.text import Piece, Text, literal

_WITH_INFINITY = (DType.F8E5M2, DType.F16, DType.BF16, DType.F32, DType.F64)
_NEAREST = {
    literal(sign * np.inf, dtype): literal(sign * float(ml_dtypes.finfo(dtype.numpy).max), dtype)
    for dtype in _WITH_INFINITY
    for sign in (1, -1)
}
_STRING_OR_BITS = re.compile(r'"[^"]*"|\b0x[0-9A-F]+\b')


def _finite(piece: Piece) -> Piece:
    if isinstance(piece, str):
        return _STRING_OR_BITS.sub(lambda match: _NEAREST.get(match[0], match[0]), piece)
    if isinstance(piece, np.ndarray) and DType.of(piece) in _WITH_INFINITY and np.isinf(piece).any():
        largest = ml_dtypes.finfo(piece.dtype).max
        return np.where(np.isinf(piece), np.copysign(largest, piece), piece).astype(piece.dtype)
    return piece


def without_infinities(text: Text) -> Text:
    """Each infinite constant becomes the nearest finite number of its type."""
    return replace(text, pieces=list(map(_finite, text.pieces)))
