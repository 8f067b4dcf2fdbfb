"""The table of operators.

An operator's function takes the node's inputs by position, with `None` for one that is left out, and its attributes by
name. Where a later opset made an attribute an input of the same name, one parameter serves both. A tensor is a
`Tensor`, a sequence a list, an empty optional `None`, and a graph a function. A parameter named `outputs` is told
which outputs the node names. The function gives one result, or a tuple of several. If it gives `NotImplemented`, or if
there is no function, the definition in ONNX's own schema is used.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    signature: inspect.Signature


OPERATORS: dict[tuple[str, str], dict[int, Operator]] = {}  # by domain and name, and then by the first opset


def operator(*names: str, since: int = 1, domain: str = "") -> Callable[[F], F]:
    """Registers the function for the opsets from `since` up to that of the next function."""

    def register(function: F) -> F:
        for name in names:
            OPERATORS.setdefault((domain, name), {})[since] = Operator(function, inspect.signature(function))
        return function

    return register


def find(domain: str, name: str, version: int) -> Operator | None:
    versions = OPERATORS.get((domain, name), {})
    return versions.get(max((since for since in versions if since <= version), default=0))
