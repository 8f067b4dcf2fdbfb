"""Example arguments for a model, from shapes in which some sizes are not given."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchlower.frontends.pytorch.capture.attributes import restoring
from torchlower.frontends.pytorch.capture.example_sizes import GUESSES, ExampleSizes, without_logged_tracebacks
from torchlower.frontends.pytorch.capture.recorder import TRACING_LOCK
from torchlower.frontends.pytorch.capture.torchscript import as_python


def example_shapes(
    function: Callable[..., Any], shapes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype]
) -> list[list[int]]:
    """Replaces each -1 with a size that the function takes, if a few runs on fake tensors find one."""
    function = as_python(function)
    owner = getattr(function, "__self__", function)
    for guess in GUESSES:
        sizes = ExampleSizes(guess)
        with TRACING_LOCK, without_logged_tracebacks():
            while True:
                examples = sizes.restart()
                symbolic = [
                    [sizes.size(f"{i}.{axis}") if size == -1 else size for axis, size in enumerate(shape)]
                    for i, shape in enumerate(shapes)
                ]
                before = examples.count_guards()
                try:
                    with restoring(owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()):
                        examples.run(function, *map(examples.tensor, symbolic, dtypes))
                except Exception as error:
                    if sizes.mend(error, before):
                        continue
                    break
                return _filled(shapes, sizes.values, guess)
    return _filled(shapes, {}, GUESSES[0])  # the real trace then says what is wrong


def _filled(shapes: Sequence[Sequence[int]], values: dict[str, int], guess: int) -> list[list[int]]:
    return [
        [values.get(f"{i}.{axis}", guess) if size == -1 else size for axis, size in enumerate(shape)]
        for i, shape in enumerate(shapes)
    ]
