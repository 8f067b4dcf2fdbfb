"""Puts fake tensors in place of a model's tensors for the length of a trace."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from torchlower.frontends.pytorch.capture.attributes import tables
from torchlower.frontends.pytorch.capture.training.optimizers import overwrite


@contextmanager
def with_fake_tensors(
    model: torch.nn.Module, fake_of: Callable[[torch.Tensor], torch.Tensor]
) -> Iterator[Callable[[], None]]:
    """Gives a function that turns the block's assignments to buffers into writes. The model is restored on leaving."""
    saved = [(prefix, table, dict(table)) for prefix, table in tables(model)]

    def keep_assignments() -> None:
        replaced = []
        for prefix, table, old in saved:
            for key in {**old, **table}:
                value, new = old.get(key), table.get(key)
                if isinstance(value, torch.Tensor):
                    replaced += [] if new is fake_of(value) else [(f"'{prefix}{key}'", fake_of(value), new)]
                elif isinstance(new, torch.Tensor) or (isinstance(new, int | float) and new != value):
                    warnings.warn(
                        f"the step assigns to '{prefix}{key}', but a compiled step can only write to tensors that "
                        f"exist before it, so it stays {value!r}. If it must last, make it a buffer",
                        stacklevel=2,
                    )
        overwrite(replaced)

    try:
        for _, table, old in saved:
            table.update({key: fake_of(value) for key, value in old.items() if isinstance(value, torch.Tensor)})
        yield keep_assignments
    finally:
        for _, table, old in saved:
            for key in table.keys() - old.keys():
                del table[key]
            table.update(old)
