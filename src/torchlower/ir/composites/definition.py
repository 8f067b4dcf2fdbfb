"""How a composite is defined."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torchlower.ir import ops
from torchlower.ir.graph import Node, Value

Expansion = TypeVar("Expansion", bound=Callable[..., Any])

COMPOSITES: dict[str, Callable[..., Any]] = {}  # the expansions, by name


def composite(expansion: Expansion) -> Expansion:
    """Makes each call of the function one node of its name.

    Positional parameters are the operands, of which a last one may be `None`. Keywords are the attributes. The body is
    the expansion, and the types of what it returns are the type rule.
    """
    COMPOSITES[expansion.__name__] = expansion

    @functools.wraps(expansion)
    def emit(*operands: Value | None, **attributes: Any) -> Any:
        present = [operand for operand in operands if operand is not None]
        return ops.composite(expansion.__name__, functools.partial(expansion, **attributes), present, **attributes)

    return cast(Expansion, emit)


def is_composite(node: Node | None, *names: str) -> bool:
    return node is not None and node.op == "composite" and node["name"] in names
