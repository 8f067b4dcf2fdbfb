"""Reads back the builtin attributes that `writer.attribute` prints, in our spelling or in MLIR's."""

import re
from typing import Any

import numpy as np

from torchlower.ir import DType
from torchlower.targets.writer import element_type

_TOKEN = re.compile(r'\s*("(?:[^"\\]|\\.)*"|[][{},=]|[-+\w.<>]+(?: : \w+)?)')
_WORDS: dict[str, Any] = {"true": True, "false": False, **{element_type(dtype): dtype for dtype in DType}}
_ESCAPES = {b"n": b"\n", b"t": b"\t"}


def unquote(literal: str) -> str:
    def byte(escape: re.Match[bytes]) -> bytes:
        return bytes.fromhex(escape[1].decode()) if len(escape[1]) == 2 else _ESCAPES.get(escape[1], escape[1])

    return re.sub(rb"\\([0-9A-F]{2}|.)", byte, literal[1:-1].encode()).decode(errors="replace")


def _scalar(token: str) -> Any:
    if token[0] == '"':
        return unquote(token)
    word, _, type = token.partition(" : ")
    if word.startswith("0x") and type == "f64":
        return float(np.uint64(int(word, 16)).view(np.float64))
    return _WORDS[word] if word in _WORDS else float(word) if "." in word else int(word)


def read_attribute(text: str) -> Any:
    """The attribute that `text` starts with."""
    tokens = (match[1] for match in _TOKEN.finditer(text))

    def until(closing: str) -> Any:
        return (token for token in iter(tokens.__next__, closing) if token not in (",", "="))

    def value(token: str) -> Any:
        if token == "[":
            return [value(item) for item in until("]")]
        if token == "{":
            entries = until("}")
            return {unquote(key) if key[0] == '"' else key: value(next(entries)) for key in entries}
        return _scalar(token)

    return value(next(tokens))
