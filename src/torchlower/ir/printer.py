"""The IR as text for people to read. `graph.py` prints through this, so its classes are not named here."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import numpy as np


def format_graph(graph: Any) -> str:
    numbers = count()
    return "\n".join(_lines(graph, "graph", defaultdict(lambda: f"%{next(numbers)}")))


def _lines(graph: Any, title: str, names: dict[Any, str]) -> Iterator[str]:
    def declare(values: Iterable[Any]) -> str:
        return ", ".join(f"{names[value]}: {value.type}" for value in values)

    yield f"{title}({declare(graph.arguments)}):"
    for requirement in graph.requirements:
        yield f"  {requirement}"
    for node in graph.nodes:
        inputs = [names[operand] for operand in node.operands]
        inputs += [f"{name}={_attribute(attr)}" for name, attr in node.attrs.items() if name not in node.regions]
        yield f"  {declare(node.results)}{' = ' if node.results else ''}{node.op}({', '.join(inputs)})"
        for name, region in node.regions.items():
            yield from (f"    {line}" for line in _lines(region, name, names))
    yield f"  return {', '.join(names[result] for result in graph.results)}"


def _attribute(attr: Any) -> str:
    if isinstance(attr, np.ndarray):
        return str(attr.tolist()) if attr.size <= 8 else "..."
    return str(attr)
