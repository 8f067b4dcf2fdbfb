"""The variables and attributes that a function's bytecode names, and what it does with each.

A pattern that is not recognized counts as a plain read, which guards the most.
"""

import dis
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Literal

Scope = Literal["global", "cell", "attribute", "module"]

_SCOPES: dict[str, Scope] = {"GLOBAL": "global", "DEREF": "cell", "ATTR": "attribute", "METHOD": "attribute"}
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_TAKE_A_WHOLE_STRING = ("PRECALL", "CALL", "LOAD_CONST", "BINARY_SUBSCR", "STORE_SUBSCR", "COMPARE_OP", "CONTAINS_OP")


@dataclass(frozen=True)
class Use:
    """`x`, `x = ...`, `x += 1`, `x.append(...)`, or `x[key]` with a constant key and the use of that item."""

    kind: Literal["read", "store", "count", "append", "item"]
    key: str | None = None
    of_item: "Use | None" = None


READ, STORE, COUNT, APPEND = Use("read"), Use("store"), Use("count"), Use("append")


@functools.lru_cache(maxsize=4096)
def accesses(code: CodeType) -> frozenset[tuple[Scope, str, Use]]:
    found: set[tuple[Scope, str, Use]] = set()
    instructions = [each for each in dis.get_instructions(code) if each.opname not in ("SWAP", "EXTENDED_ARG")]
    end_of_count = None
    for at, instruction in enumerate(instructions):
        action, _, place = instruction.opname.partition("_")
        scope, name = _SCOPES.get(place.rpartition("_")[2]), instruction.argval
        if action == "IMPORT" and isinstance(name, str):
            found.add(("module" if place == "NAME" else "attribute", name, READ))
        if scope is None or at == end_of_count:
            continue
        following = instructions[at + 1 : at + 9]
        if action != "LOAD":
            found.add((scope, name, STORE))
        elif _counts(name, following):
            found.add((scope, name, COUNT))
            end_of_count = at + 3
        else:
            found.add((scope, name, _use(following)))
    return frozenset(found)


def _counts(name: str, following: Sequence[dis.Instruction]) -> bool:
    if len(following) < 3:
        return False
    amount, operation, store = following[:3]
    is_constant = amount.opname in _CONSTANTS and type(amount.argval) is int
    return is_constant and operation.argrepr in ("+=", "-=") and store.opname[:5] == "STORE" and store.argval == name


def _use(following: Sequence[dis.Instruction]) -> Use:
    if len(following) < 2:
        return READ
    first, second = following[:2]
    if first.opname in ("LOAD_ATTR", "LOAD_METHOD") and first.argval == "append":
        return APPEND
    if first.opname == "LOAD_CONST" and isinstance(first.argval, str):
        if second.opname == "BINARY_SUBSCR":
            return Use("item", first.argval, _use(following[2:]))
        if second.opname == "STORE_SUBSCR":
            return Use("item", first.argval, STORE)
    return READ


@functools.lru_cache(maxsize=4096)
def spelled_names(code: CodeType) -> tuple[frozenset[str], tuple[str, ...]]:
    """The strings that the function could give to `getattr`, and those that it could build such a name from."""
    instructions = list(dis.get_instructions(code))
    whole = {text for constant in code.co_consts for text in (constant if type(constant) is tuple else [constant])}
    parts = {
        this.argval.partition("%")[0].partition("{")[0]
        for this, following in itertools.pairwise(instructions)
        if this.opname == "LOAD_CONST" and isinstance(this.argval, str) and following.opname not in _TAKE_A_WHOLE_STRING
    }
    return frozenset(text for text in whole if isinstance(text, str)), tuple(part for part in parts if part.strip("_"))
