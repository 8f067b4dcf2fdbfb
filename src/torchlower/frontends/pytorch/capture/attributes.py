"""What a model keeps on its modules, and the assignments of Python numbers there that a trace cannot repeat."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def tables(model: torch.nn.Module) -> list[tuple[str, dict[str, Any]]]:
    """Every dictionary in which the model keeps tensors and settings, with the prefix of their names."""
    modules = [(f"{path}." if path else "", module) for path, module in model.named_modules()]
    return [(prefix, table) for prefix, m in modules for table in (m._parameters, m._buffers, vars(m))]


@contextmanager
def warning_of_assignments(model: torch.nn.Module) -> Iterator[None]:
    before = [
        (prefix + key, table, key, value)
        for prefix, table in tables(model)
        for key, value in table.items()
        if isinstance(value, int | float)
    ]
    yield
    for name, table, key, value in before:
        new = table.get(key)
        if new is not value and isinstance(new, int | float) and new != value:
            warnings.warn(
                f"the program changes '{name}' from {value!r} to {new!r}, but every call of the lowered program "
                f"starts from {value!r}. If that is meant to happen once, run the model before lowering it; "
                f"if it must go on changing, make it a buffer",
                stacklevel=3,
            )
