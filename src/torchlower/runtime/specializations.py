"""The one cache of what was compiled for particular sizes or Python values."""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

Entry = TypeVar("Entry")

CAPACITY = 32
_MANY = 8


class Specializations(Generic[Entry]):
    """Keeps the entries that were used last. A hit takes no lock, and a key is built by one thread at a time."""

    def __init__(self, warning: str = "", capacity: int | None = None) -> None:
        """`warning` is given once many have been built; it may hold `{count}`."""
        self.builds = 0
        self._warning, self._capacity = warning, capacity or CAPACITY
        self._entries: dict[Hashable, Entry] = {}
        self._lock = threading.RLock()

    def __iter__(self) -> Iterator[Entry]:
        """The last used comes first."""
        return reversed(list(self._entries.values()))

    def find(self, key: Hashable) -> Entry | None:
        entry = self._entries.get(key)
        if entry is not None and len(self._entries) > 1:
            self._entries[key] = self._entries.pop(key, entry)
        return entry

    def get(self, key: Hashable, build: Callable[[], Entry]) -> Entry:
        with self._lock:
            entry = self.find(key)
            return self.add(build(), key) if entry is None else entry

    def add(self, entry: Entry, key: Hashable = None, **details: str) -> Entry:
        """An entry without a key is found by iterating. `details` fill the warning's other fields."""
        self.builds += 1
        self._entries[object() if key is None else key] = entry
        for stale in list(self._entries)[: -self._capacity]:
            self._entries.pop(stale, None)
        if self.builds == _MANY and self._warning:
            warnings.warn(self._warning.format(count=_MANY, **details), stacklevel=2)
        return entry
