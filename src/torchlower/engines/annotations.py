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
        attribute = attributes.get(int(argument[2]))
        return argument[0] if attribute is None else f"{argument[1]} {{{attribute}{', ' if argument[3] else '}'}"

    return text[:start] + re.sub(r"(%arg(\d+): tensor<[^>]*>+)( \{)?", annotated, text[start:end]) + text[end:]
