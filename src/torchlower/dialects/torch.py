"""The Torch dialect's registration."""

from typing import Any

from torchlower.errors import LoweringError

__all__ = ["register_dialect"]


def register_dialect(context: Any, load: bool = True) -> None:
    """A context of `torchlower.ir` knows the dialect from the start, so this only loads it."""
    try:
        context.dialects["torch"]
    except IndexError:
        raise LoweringError("the context lacks the Torch dialect; use torchlower.ir.Context()", "options") from None
