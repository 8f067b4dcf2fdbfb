"""Python numbers that a forward pass assigns to its modules. A trace cannot repeat that."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def warning_of_assignments(model: torch.nn.Module) -> Iterator[None]:
    before = [
        (f"{path}.{key}".lstrip("."), vars(module), key, value)
        for path, module in model.named_modules()
        for key, value in vars(module).items()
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
