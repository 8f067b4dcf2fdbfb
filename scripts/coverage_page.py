"""Writes the page on operator coverage from a sweep's results."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from torchlower.diagnostics.conformance.modes import MODES
from torchlower.diagnostics.conformance.results import CRASH, PASS, REFUSED, SKIPPED, WRONG, Column, Result, Store

_BACKEND_TITLES = {
    "interpreter": "Interpreter",
    "native": "Native",
    "xla": "StableHLO on XLA",
    "iree": "Linalg on IREE",
    "stock-iree": "Linalg on stock `iree-compile`",
    "upstream": "Linalg on upstream MLIR",
    "tosa": "TOSA on the reference model",
}
_MODES = (*MODES, "large")
BACKENDS = tuple(_BACKEND_TITLES)
_METHOD = """\
## Method

`make coverage` runs `torchlower conform` and writes this page. [Writing a back end](writing-a-back-end.md#testing-it)
shows how to run a part of it.

- An entry counts if it takes the element type on a CPU, its inputs determine its values, and `torch.export` itself can
  trace it. One that only our way of capturing fails on counts as refused.
  Random operators are lowered and run too, but only their shapes and types are compared, so they do not count.
- The samples of an entry are put in a seeded order. An engine runs the first two that PyTorch can trace. The
  interpreter runs all of them; the table says how many were run.
- An entry passes if every sample agrees with eager. Integers and booleans must be equal, and NaN and infinities must
  be in the same places. A float may differ by 1e-3 of its own size, or of a tenth of its tensor's median size (at
  least 0.01) if that is more. The bound is 1e-7 for `float64`, 1e-2 for `float16` and 5e-2 for `bfloat16`.
  Some of eager's 16-bit kernels round every partial sum, so a 16-bit result may agree with eager in `float32` instead.
  Eager's Airy function and Bessel J and Y are up to 3e-6 from the true values in `float64`, so their bound stays 1e-3.
  A gradient may agree with eager in `float64` instead: for attention, its two precisions differ by more than that.
- Where PyTorch leaves a choice open (the index of one of several equal elements, the sign of a singular vector),
  the part that is determined is compared.
- `forward` goes through `torch.export` and runs the portable text, or on the native engine what `compile`
  makes. `gradient` runs AOTAutograd's forward and backward
  graphs, as `torch.compile` does. `dynamic` marks every dimension `Dim.AUTO` and runs the dynamic text at the sample's
  sizes, StableHLO after shape refinement.
- `large` is not OpInfo. It runs our own programs through `compile` at two seeded sets of large and awkward sizes, on
  plain values and with NaN, infinities and extremes planted. There a result may agree with eager in `float64` instead,
  and a product that has cancelled is held to the whole median size.
- *Refused* is a `LoweringError` with a reason. *Crashed* is any other error, an engine that rejects our text, a
  process that dies, or a hang. *Wrong* is a result that differs from eager's.

## Indices out of range

Eager raises an error for an index outside its axis, and so does `compile`. The text of `lower` does not check: a
read takes the nearest element of the axis, and a write is dropped. Neither touches memory outside the tensor. A
negative index counts from the end wherever eager accepts one.

## Values that eager leaves open

- Which of `0.0` and `-0.0` the larger or smaller of the two is, in `maximum`, `minimum`, `clamp` and `relu`.
- The integer that NaN, or a float outside the integer's range, converts to.
- Which of several equal elements `topk`, `kthvalue` and `mode` give the index of.
- An integer divided by zero. Eager and `compile` raise an error, and the text of `lower` gives 0.
"""


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(str(cell).replace('|', '/') for cell in line)} |\n" for line in lines)


def _order(column: Column) -> tuple[object, ...]:
    return column.dtype != "float32", column.dtype, _MODES.index(column.mode), BACKENDS.index(column.backend)


def _counted(results: Sequence[Result]) -> dict[Column, list[Result]]:
    columns = defaultdict(list)
    for result in sorted(results, key=lambda result: _order(result.column)):
        if result.counts:
            columns[result.column].append(result)
    return columns


def _shares(results: Sequence[Result]) -> str:
    rows = []
    for column, counted in _counted([result for result in results if result.column.dtype == "float32"]).items():
        counts = Counter(result.status for result in counted)
        share = f"{counts[PASS] / len(counted):.1%}"
        numbers = [len(counted), sum(r.samples for r in counted), *(counts[s] for s in (REFUSED, CRASH, WRONG))]
        rows.append([column.mode, _BACKEND_TITLES[column.backend], share, *numbers])
    return _table(["Mode", "Back end", "Pass", "Entries", "Samples", "Refused", "Crashed", "Wrong"], rows)


def _other_types(results: Sequence[Result]) -> str:
    columns, rows = _counted(results), []
    backends = [each for each in BACKENDS if any(c.backend == each and c.dtype != "float32" for c in columns)]
    for dtype in sorted({column.dtype for column in columns} - {"float32"}):
        found = [columns.get(Column("forward", dtype, backend), []) for backend in backends]
        cells = [f"{sum(result.status == PASS for result in each)} of {len(each)}" for each in found]
        rows.append([f"`{dtype}`", *cells, sum(result.status == WRONG for each in found for result in each)])
    return _table(["Type", *(_BACKEND_TITLES[backend] for backend in backends), "Wrong"], rows)


def _plain_reason(result: Result) -> str:
    """Without the sample, paths and the operator's name, so that entries with one reason share a row."""
    reason = re.sub(r"(?<![\w.])/[\w./-]+", "", result.reason.partition(" @ ")[0])
    reason = re.sub(r"^\w+\.[\w.]+( \(from [\w.]+\))?: ", "", re.sub(r"^result \d+ is", "a result is", reason))
    return reason if len(reason) <= 160 else f"{reason[:157]}..."


def _places(columns: Sequence[Column]) -> str:
    parts = [dict.fromkeys(part) for part in zip(*sorted(columns, key=_order), strict=True)]
    return "; ".join(", ".join(part) for part in parts)


def _gaps(results: Sequence[Result]) -> str:
    columns = defaultdict(list)
    for result in results:
        if result.failed:
            columns[result.entry, result.status.lower(), _plain_reason(result)].append(result.column)
    names = defaultdict(list)
    for (entry, status, reason), found in sorted(columns.items()):
        names[_places(found), status, reason].append(f"`{entry}`")
    return _table(["Entries", "Where", "Outcome", "Reason"], [[", ".join(each), *key] for key, each in names.items()])


def _not_counted(results: Sequence[Result]) -> str:
    reasons = defaultdict(list)
    for result in results:
        if result.column == Column("forward", "float32", "interpreter") and not result.counts:
            if result.status != SKIPPED:
                reason = "Random or uninitialized values"
            elif not result.reason:
                reason = "Does not take `float32` on a CPU"
            else:
                reason = "Does not run in eager on a CPU" if " @ " not in result.reason else "`torch.export` fails"
            reasons[reason].append(f"`{result.entry}`")
    return _table(["Why", "Entries"], [[reason, ", ".join(sorted(names))] for reason, names in sorted(reasons.items())])


def write_docs(results: Sequence[Result], path: Path) -> None:
    version = torch.__version__.partition("+")[0]
    sections = [
        f"# Operator coverage\n\nThe share of the OpInfo entries of PyTorch {version} that agree with eager.\n",
        f"## `float32`\n\n{_shares(results)}",
        "## Other types\n",
        "The interpreter and the native engine run two samples of every 4th entry, and the others of every 20th.\n",
        _other_types(results),
        _METHOD,
        f"## Gaps\n\n{_gaps(results)}",
        f"## Entries that do not count\n\nThese are left out of the `float32` figures.\n\n{_not_counted(results)}",
    ]
    path.write_text("\n".join(sections), encoding="utf-8")


if __name__ == "__main__":
    found = [result for result in Store(Path(sys.argv[1])).results.values() if result.column.mode in _MODES]
    write_docs(found, Path(__file__).parents[1] / "docs" / "operators.md")
    sys.exit(any(result.status == WRONG for result in found))
