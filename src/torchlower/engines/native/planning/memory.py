"""Lets temporary buffers whose lives do not overlap share memory. Those that do so make up a bin."""

from collections import defaultdict
from collections.abc import Callable

from torchlower.engines.native.algebra.buffers import Buffer, Role
from torchlower.engines.native.steps import Loop, Step, blocks_of, buffers_of

_MOST_WASTE = 8  # a buffer takes no bin that is so many times its size, which a larger one would soon miss


def _lifetimes(steps: list[Step]) -> dict[Buffer, list[int]]:
    lives: dict[Buffer, list[int]] = {}
    clock = 0

    def visit(block: list[Step]) -> set[Buffer]:
        nonlocal clock
        used: set[Buffer] = set()
        for step in block:
            start = clock = clock + 1
            named = [buffer for buffer in buffers_of(step) if buffer.role is Role.TEMPORARY]
            for buffer in named:
                lives.setdefault(buffer, [clock, clock])[1] = clock
            inner = set(named).union(*map(visit, blocks_of(step)))
            for buffer in inner if isinstance(step, Loop) else ():
                if lives[buffer][0] <= start:  # the next trip reads it again
                    lives[buffer][1] = clock
            used |= inner
        return used

    visit(steps)
    return lives


def share_memory(steps: list[Step], kind: Callable[[Buffer], object]) -> list[list[Buffer]]:
    """Only buffers of one `kind` share a bin. Of the bins that fit, the one freed last is likeliest to be cached."""
    bins: list[list[Buffer]] = []
    sizes: list[int] = []
    free: dict[object, list[int]] = defaultdict(list)
    taken: dict[Buffer, int] = {}
    events = [(time, is_end, buffer) for buffer, life in _lifetimes(steps).items() for is_end, time in enumerate(life)]
    for _, is_end, buffer in sorted(events, key=lambda event: event[:2]):
        candidates, size = free[kind(buffer)], buffer.bytes.estimate
        if is_end:
            candidates.insert(0, taken[buffer])
            continue
        fitting = [number for number in candidates if size <= sizes[number] <= max(size, 64) * _MOST_WASTE]
        growing = [number for number in candidates if sizes[number] < size]
        if fitting or growing:
            number = fitting[0] if fitting else max(growing, key=sizes.__getitem__)
            candidates.remove(number)
        else:
            number = len(bins)
            bins.append([])
            sizes.append(0)
        bins[number].append(buffer)
        sizes[number], taken[buffer] = max(sizes[number], size), number
    return bins
