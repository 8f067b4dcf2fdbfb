"""What every subcommand does alike: progress on a terminal, and an error as a message and a status."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from torchlower.engines.engine import engine_names
from torchlower.errors import ArgumentError, LoadError, LoweringError, MissingExtraError


class Command(click.Command):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:  # the reader, `head` say, has seen enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise click.exceptions.Exit(141) from None
        except (LoweringError, ArgumentError, LoadError, MissingExtraError, OSError) as error:
            raise click.ClickException(str(error)) from error


class Group(Command, click.Group):
    pass


class EngineName(click.Choice[str]):
    """The choices are read when they are needed, so that they hold what packages have registered."""

    def __init__(self, *others: str) -> None:
        self._others, self.case_sensitive = others, True

    @property
    def choices(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*engine_names(), *self._others)


@contextlib.contextmanager
def working(activity: str) -> Iterator[Callable[[str], None]]:
    """Gives a function that says what is being done now. Whatever the model prints goes to standard error."""
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    progress = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = progress.add_task(activity)
    with progress if sys.stderr.isatty() else contextlib.nullcontext(), contextlib.redirect_stdout(sys.stderr):
        yield lambda activity: progress.update(task, description=activity)
