"""The default decomposition table."""

from collections.abc import Callable
from typing import Any

from torchlower.driver.decomposition import default_table

__all__ = ["get_decomposition_table"]


def get_decomposition_table() -> dict[Any, Callable[..., Any]]:
    """A copy of the table that `decomposition_table=None` stands for, by operator overload."""
    return dict(default_table())
