"""Keeps the memory of XLA's temporaries from going back to the system between calls.

XLA takes one block from `malloc` for each call. glibc maps a large block afresh each time, and the page faults then
cost up to a third of the call. But it serves any size from a free span of its heap. So this makes such a span, holds
it between calls, and frees it just before each one. No setting of the allocator changes, and at worst XLA's block is
mapped as it would have been.
"""

import ctypes
import mmap
import platform
import threading
import weakref
from typing import Any

_LEAST = 8 << 20  # bytes; glibc soon learns to keep smaller blocks
_MOST = 8 << 30  # bytes; more than this is too much to hold between calls
_BRICK = 120 << 10  # bytes; just under the least size that glibc maps
_HEADER = 16  # bytes between neighbouring blocks
_SLACK = 4 << 20  # bytes, for what else a call allocates before its temporaries
_DECOY = 16  # bricks in a hole before the span; small blocks go to the smallest hole that fits, and so spare the span
_ATTEMPTS = 3  # spans to make before giving up, since long-lived blocks may settle in one


def _glibc() -> Any:
    if platform.libc_ver()[0] != "glibc":
        return None
    library = ctypes.PyDLL(None)
    library.malloc.restype = library.sbrk.restype = ctypes.c_void_p
    library.malloc.argtypes, library.free.argtypes = [ctypes.c_size_t], [ctypes.c_void_p]
    library.sbrk.argtypes = [ctypes.c_ssize_t]
    library.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return library


_LIBC = _glibc()


class Scratch:
    """A context for calls on the main thread, which alone has a heap that can hold such a span."""

    _shared: "weakref.ref[Scratch] | None" = None

    def __init__(self) -> None:
        self._size = self._extra = self._attempts = 0
        self._blocks: list[int] = []  # the span's two ends; the upper one keeps the heap from shrinking
        self._resident: list[int] = []
        weakref.finalize(self, _free, self._resident, self._blocks)

    @classmethod
    def for_call(cls, temporaries: int, results: int) -> "Scratch | None":
        """All executables share one, as large as the largest needs. It is freed with the last of them."""
        if _LIBC is None or not _LEAST <= temporaries <= _MOST:
            return None
        scratch = (cls._shared and cls._shared()) or cls()
        cls._shared = weakref.ref(scratch)
        if temporaries > scratch._size or results > scratch._extra:
            scratch._size, scratch._extra = max(scratch._size, temporaries), max(scratch._extra, results)
            scratch._attempts = 0
        return scratch

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            _free(self._resident)
            is_due = not self._attempts or (self._attempts < _ATTEMPTS and not self._hold(self._size + mmap.PAGESIZE))
            _free(self._resident)
            if is_due:
                self._attempts += 1
                self._make_span(self._size + self._extra + _SLACK)

    def __exit__(self, *_: Any) -> None:
        """The call's results may lie right behind its temporaries, so the slack is not always there to hold."""
        if threading.current_thread() is threading.main_thread() and not self._hold(self._size + _SLACK // 2):
            self._hold(self._size)

    def _hold(self, size: int) -> bool:
        """Whether the heap had so much in one piece."""
        self._resident.append(_LIBC.malloc(size) or 0)
        if not (is_in_heap := 0 < self._resident[-1] < _LIBC.sbrk(0)):
            _free(self._resident)
        return is_in_heap

    def _make_span(self, size: int) -> None:
        """Neighbouring blocks merge when they are freed. The first few may land in holes elsewhere."""
        _free(self._blocks)
        length = size // _BRICK + 1
        bricks, run, needed = [_LIBC.malloc(_BRICK) or 0], 0, length + _DECOY
        while run < needed and len(bricks) < 4 * needed + 4096 and bricks[-1]:
            bricks.append(_LIBC.malloc(_BRICK) or 0)
            run = run + 1 if bricks[-1] - bricks[-2] == _BRICK + _HEADER else 0
        if run == needed:
            self._blocks += bricks.pop(), bricks.pop(-length - 1)
            start = self._blocks[1] // mmap.PAGESIZE * mmap.PAGESIZE
            _LIBC.madvise(start, self._blocks[0] - start, mmap.MADV_HUGEPAGE)
        _free(bricks)


def _free(*lists: list[int]) -> None:
    for addresses in lists:
        while addresses:
            _LIBC.free(addresses.pop())
