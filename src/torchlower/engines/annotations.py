"""Adds an engine's own attributes to portable text."""

import re
from collections.abc import Mapping


def annotate_main(text: str, attributes: Mapping[int, str]) -> str:
    """Gives arguments of `main` an attribute each, by position."""
    if not attributes:
        return text
    start = text.index("func.func @main(")
    end = text.index("\n", start)

    def annotated(argument: re.Match[str]) -> str:
        attribute = argument[2] and attributes.get(int(argument[2]))
        return argument[0] if attribute is None else f"{argument[1]} {{{attribute}{', ' if argument[3] else '}'}"

    pattern = r'"(?:[^"\\]|\\.)*"|(%arg(\d+): tensor<[^>]*>+)( \{)?'  # a string is passed over
    return text[:start] + re.sub(pattern, annotated, text[start:end]) + text[end:]
