"""Pieces of C. Text from the model only ever becomes an escaped string or the inside of a comment."""

import json
from collections.abc import Iterable


def string(text: str | bytes) -> str:
    data = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    return '"' + "".join(chr(x) if 32 <= x < 127 and x not in b'"\\?' else f"\\{x:03o}" for x in data) + '"'


def commented(text: str) -> str:
    """One line of ASCII that can neither end a comment nor hold a trigraph."""
    return json.dumps(text)[1:-1].replace("/", "\\u002f").replace("?", "\\u003f")


def braces(items: Iterable[object]) -> str:
    """C has no empty initializer."""
    return "{" + (", ".join(str(int(x) if isinstance(x, bool) else x) for x in items) or "0") + "}"


def array(element: str, items: Iterable[object]) -> str:
    return f"({element}[]){braces(items)}"
