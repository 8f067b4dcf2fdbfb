"""Gives a failure the command that reproduces it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from torchlower.errors import LoweringError
from torchlower.frontends.pytorch.capture.program import Program
from torchlower.options import CompileOptions

# Each gives a command, or nothing. `diagnostics` adds its own, which is built on the driver.
REPORTERS: list[Callable[[Sequence[Program], LoweringError, CompileOptions], str]] = []


@contextlib.contextmanager
def reporting(options: CompileOptions, *programs: Program) -> Iterator[None]:
    try:
        yield
    except LoweringError as error:
        for reporter in REPORTERS if error.stage != "options" else ():
            with contextlib.suppress(Exception):  # the error matters more than its report
                error.reproducer = error.reproducer or reporter(programs, error, options)
        raise
