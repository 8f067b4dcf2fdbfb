"""Puts the names of external weights into a module's text, on their arguments or as IREE's named parameters."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from torchlower.targets.text import Piece, Text, quote, symbol

ATTRIBUTE = "torchlower.name"
SCOPE = "model"  # as in `iree-run-module --parameters=model=FILE`

Names = Mapping[str, Sequence[str]]  # by function, a name for each of its leading arguments

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|->|[][(){}<>,]')


def with_argument_names(text: Text, names: Names) -> Text:
    def named(argument: str, name: str) -> str:
        entry = f"{ATTRIBUTE} = {quote(name)}"
        return f"{argument[:-1]}, {entry}}}" if argument.endswith("}") else f"{argument} {{{entry}}}"

    def header(function: str, start: str, arguments: list[str], end: str) -> str:
        arguments[: len(names[function])] = map(named, arguments, names[function])
        return f"{start}{', '.join(arguments)}{end}"

    return _with_headers(text, names, header)


def with_named_parameters(text: Text, names: Names) -> Text:
    """The leading arguments become loads of globals, which functions that share a weight share."""
    declared: set[str] = set()

    def header(function: str, start: str, arguments: list[str], end: str) -> str:
        before, loads = "", ""
        for argument, name in zip(arguments, names[function], strict=False):
            value, type = argument.split(": ", 1)
            variable = symbol(f"{SCOPE}.{name}")
            if name not in declared:
                parameter = f"#flow.parameter.named<{quote(SCOPE)}::{quote(name)}>"
                before += f"  util.global private {variable} = {parameter} : {type}\n"
                declared.add(name)
            loads += f"\n    {value} = util.global.load immutable {variable} : {type}"
        line, newline, rest = end.partition("\n")
        return f"{before}{start}{', '.join(arguments[len(names[function]) :])}{line}{loads}{newline}{rest}"

    return _with_headers(text, names, header)


def _with_headers(text: Text, names: Names, rewritten: Callable[[str, str, list[str], str], str]) -> Text:
    """A writer gives each function's first line as one piece."""
    heads = {f"func.func {symbol(function)}(": function for function, own in names.items() if own}

    def piece_for(piece: Piece) -> Piece:
        for head, function in heads.items():
            if isinstance(piece, str) and piece.lstrip().startswith(head):
                first = piece.index(head) + len(head)
                stops = list(_argument_ends(piece, first))
                starts = [first, *(stop + 1 for stop in stops)]
                arguments = [piece[start:stop].strip() for start, stop in zip(starts, stops, strict=False)]
                return rewritten(function, piece[:first], arguments, piece[stops[-1] :])
        return piece

    return replace(text, pieces=list(map(piece_for, text.pieces))) if heads else text


def _argument_ends(line: str, start: int) -> Iterator[int]:
    depth = 0
    for token in _TOKEN.finditer(line, start):
        depth += (token[0] in ("(", "[", "{", "<")) - (token[0] in (")", "]", "}", ">"))
        if depth < 0 or (depth == 0 and token[0] == ","):
            yield token.start()
        if depth < 0:
            return
