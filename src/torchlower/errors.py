"""The errors that every layer raises, and the source location that they point to."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class ModuleCall:
    """One call of a module whose class the user has named as a composite."""

    key: str
    name: str


@dataclass(frozen=True, slots=True)
class Location:
    """Where in the user's program an operation comes from."""

    operator: str = ""
    file: str = ""
    line: int = 0
    code: str = ""
    module_path: str = ""
    node: str = ""  # the name of the captured graph's node
    # Outermost first, or `None` for an operation that belongs to whichever calls are around it.
    calls: tuple[ModuleCall, ...] | None = field(default=(), compare=False)
    # Which of the checkpoints' second runs of the line it is, or 0. Those repeat earlier work on purpose.
    recomputation: int = field(default=0, compare=False)

    def __str__(self) -> str:
        parts = [f"at {self.file}:{self.line}"] if self.file else []
        if self.module_path:
            parts.append(f"in {self.module_path}")
        place = " ".join(parts)
        return f"{place}: {self.code}" if self.code else place


@dataclass(frozen=True)
class Problem:
    """One reason why a program does not lower."""

    reason: str
    location: Location = Location()
    types: str = ""

    def __str__(self) -> str:
        subject = f"{self.location.operator}{self.types}: " if self.location.operator else ""
        place = str(self.location)
        return f"{subject}{self.reason}" + (f"\n    {place}" if place else "")


class LoweringError(Exception):
    """A program could not be lowered. `stage` says where that was found, and `problems` lists every reason."""

    def __init__(self, problems: str | Sequence[Problem], stage: str = "") -> None:
        super().__init__(problems, stage)
        self.problems = [Problem(problems)] if isinstance(problems, str) else list(problems)
        self.stage = stage
        self.description = ""  # what the caller was doing, in its own words
        self.reproducer = ""  # the command that reproduces the failure, once a report is written

    def __str__(self) -> str:
        heading = f"lowering failed at stage '{self.stage}'" if self.stage else "lowering failed"
        heading = f"{self.description}: {heading}" if self.description else heading
        if len(self.problems) == 1:
            text = f"{heading}: {self.problems[0]}"
        else:
            text = f"{heading}, for {len(self.problems)} reasons:" + "".join(f"\n  {p}" for p in self.problems)
        return f"{text}\nTo reproduce: {self.reproducer}" if self.reproducer else text


class UnsupportedError(Exception):
    """Raised by a rule, pass or target that refuses one operation. The driver adds the operator and the line."""


class ArgumentError(TypeError, ValueError):
    """A compiled function was called with arguments that its signature does not admit."""


class SizeError(ArgumentError):
    """The sizes of a call's arguments are not among those that the function was lowered for."""


class LoadError(ValueError):
    """A saved module, a checkpoint or a file of tensors cannot be used."""


class MissingExtraError(ImportError):
    """An optional dependency is not installed."""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turns a failed import inside the block into an error that names the extra to install."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs torchlower's '{extra}' extra ({error}). "
            f'In a checkout of torchlower, run: pip install ".[{extra}]"'
        ) from error


@contextmanager
def blame(location: Location, stage: str, types: str = "") -> Iterator[None]:
    """Turns a refusal inside the block into a `LoweringError` that points at the user's line."""
    try:
        yield
    except UnsupportedError as error:
        raise LoweringError([Problem(str(error), location, types)], stage) from error


@contextmanager
def reported_as(stage: str) -> Iterator[None]:
    """Turns a failure that nothing foresaw into a `LoweringError`, which keeps it as its cause."""
    try:
        yield
    except ArgumentError:
        raise
    except UnsupportedError as error:
        raise LoweringError(str(error), stage) from error
    except (LookupError, TypeError, NotImplementedError, AttributeError, AssertionError) as error:
        raise LoweringError(f"the program has a form that is not supported: {error!r}", stage) from error
