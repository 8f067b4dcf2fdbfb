"""Where the time of one call went: by kernel, by module and by line of the user's source."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchlower.errors import Location

_ROWS = 20


@dataclass(frozen=True)
class KernelTime:
    name: str
    fused: tuple[str, ...]
    location: Location
    start: float  # of its first run, in seconds on any clock
    seconds: float  # of all its runs
    runs: int
    flops: int  # of its products, as it computes them


@dataclass(frozen=True)
class Total:
    name: str
    seconds: float
    runs: int
    flops: int


@dataclass(frozen=True, repr=False)
class Profile:
    kernels: Sequence[KernelTime]
    peak_flops: float  # a second, as measured along with the call

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def by_kernel(self) -> list[Total]:
        return self._totals(lambda kernel: f"{kernel.name}: {', '.join(dict.fromkeys(kernel.fused))}".rstrip(": "))

    def by_module(self) -> list[Total]:
        return self._totals(lambda kernel: kernel.location.module_path or "(the model itself)")

    def by_line(self) -> list[Total]:
        def line(kernel: KernelTime) -> str:
            where = kernel.location
            return f"{Path(where.file).name}:{where.line}: {where.code}" if where.file else "(no line)"

        return self._totals(line)

    def _totals(self, name_of: Callable[[KernelTime], str]) -> list[Total]:
        groups: dict[str, list[KernelTime]] = {}
        for kernel in self.kernels:
            groups.setdefault(name_of(kernel), []).append(kernel)
        totals = [
            Total(name, sum(k.seconds for k in group), sum(k.runs for k in group), sum(k.flops for k in group))
            for name, group in groups.items()
        ]
        return sorted(totals, key=lambda total: -total.seconds)

    def _share_of_peak(self, flops: int, seconds: float) -> float:
        return flops / seconds / self.peak_flops if seconds else 0

    def _table(self, title: str, totals: list[Total]) -> str:
        lines = [f"{'ms':>9} {'of time':>8} {'of peak':>8} {'runs':>6}  {title}"]
        for total in totals[:_ROWS]:
            peak = f"{self._share_of_peak(total.flops, total.seconds):.0%}" if total.flops else ""
            share = total.seconds / (self.seconds or 1)
            lines.append(f"{total.seconds * 1e3:9.3f} {share:8.1%} {peak:>8} {total.runs:6}  {total.name}")
        if rest := totals[_ROWS:]:
            lines.append(f"{sum(total.seconds for total in rest) * 1e3:9.3f} {'':24}  {len(rest)} more")
        return "\n".join(lines)

    def __repr__(self) -> str:
        share = self._share_of_peak(sum(kernel.flops for kernel in self.kernels), self.seconds)
        heading = f"{self.seconds * 1e3:.3f} ms, at {share:.0%} of a peak of {self.peak_flops / 1e9:.0f} GFLOP/s"
        tables = ("kernel", self.by_kernel()), ("module", self.by_module()), ("line", self.by_line())
        return "\n\n".join([heading, *(self._table(*table) for table in tables)])

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """The runs of a kernel in a loop are shown as one, so the kernels are laid end to end."""
        events, clock = [], 0.0
        for kernel in sorted(self.kernels, key=lambda each: each.start):
            details = {
                "fused": list(kernel.fused),
                "module": kernel.location.module_path,
                "source": str(kernel.location),
                "runs": kernel.runs,
                "share of peak": round(self._share_of_peak(kernel.flops, kernel.seconds), 3),
            }
            span = {"ph": "X", "pid": 0, "tid": 0, "ts": clock * 1e6, "dur": kernel.seconds * 1e6}
            events.append({"name": kernel.name, **span, "args": details})
            clock += kernel.seconds
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")
