"""The command line."""

import argparse
import fnmatch
import importlib
import itertools
import logging
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from scripts.coverage_page import write_docs
from torchlower.diagnostics.conformance.backends import BACKENDS
from torchlower.diagnostics.conformance.cases import entries
from torchlower.diagnostics.conformance.judging import judge
from torchlower.diagnostics.conformance.modes import MODES
from torchlower.diagnostics.conformance.results import CRASH, PASS, REFUSED, SKIPPED, WRONG, Column, Result, Store
from torchlower.diagnostics.conformance.workers import Task, run_isolated

ROOT = Path(__file__).parents[1]
DTYPES = ("float32", "bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float64", "complex64")


def _some_of(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        chosen = list(choices) if text == "all" else [name for name in text.split(",") if name]
        if unknown := set(chosen) - set(choices):
            raise argparse.ArgumentTypeError(f"{', '.join(unknown)} is not among {', '.join(choices)}")
        return chosen

    return parse


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m sweep", description="Compare torchlower with eager on OpInfo.")
    add = parser.add_argument
    add("patterns", nargs="*", default=["*"], help="entries, such as add, 'linalg.*' or '*pool*'")
    add("--exclude", action="append", default=[], metavar="PATTERN", help="entries to leave out")
    add("--backends", type=_some_of(BACKENDS), default=["interpreter"], help=f"all, or some of {','.join(BACKENDS)}")
    add("--modes", type=_some_of(list(MODES)), default=["forward"], help=f"all, or some of {','.join(MODES)}")
    add("--dtypes", type=_some_of(DTYPES), default=["float32"], help=f"all, or some of {','.join(DTYPES)}")
    add("--samples", type=int, help="samples of each entry on the interpreter (default: all); engines run two")
    add("--every", type=int, default=1, metavar="N", help="take every Nth entry")
    add("--jobs", type=int, default=1)
    add("--timeout", type=float, default=300, help="seconds to wait for one result")
    add("--results", type=Path, default=ROOT / "build" / "sweep.jsonl")
    add("--resume", action="store_true", help="skip what the results file holds")
    add("--retry", action="store_true", help="skip what the results file holds, unless it failed")
    add("--quiet", action="store_true", help="print only the failures and the totals")
    add("--write-docs", action="store_true", help="write docs/operators.md from the results file afterwards")
    return parser


def _names(options: argparse.Namespace) -> list[str]:
    def matches(name: str, patterns: Sequence[str]) -> bool:
        return any(fnmatch.fnmatchcase(spelling, p) for p in patterns for spelling in (name, entries()[name].name))

    names = [name for name in entries() if matches(name, options.patterns) and not matches(name, options.exclude)]
    return names[:: options.every]


def _backends(options: argparse.Namespace, mode: str) -> list[str]:
    return [backend for backend in options.backends if (mode, backend) != ("dynamic", "tosa")]


def _tasks(options: argparse.Namespace, names: Sequence[str], store: Store) -> Iterator[Task]:
    def is_due(result: Result | None) -> bool:
        return result is None or (result.failed if options.retry else not options.resume)

    for mode, dtype, name in itertools.product(options.modes, options.dtypes, names):
        due = [b for b in _backends(options, mode) if is_due(store.results.get((name, Column(mode, dtype, b))))]
        if due:
            yield Task(name, mode, dtype, tuple(due), options.samples)


def _totals(column: Column, results: Sequence[Result]) -> str:
    counts = Counter(result.status for result in results if result.counts)
    failures = ", ".join(f"{counts[status]} {status}" for status in (REFUSED, WRONG, CRASH))
    share, seconds = counts[PASS] / max(counts.total(), 1), sum(result.seconds for result in results)
    return f"{column}: {counts[PASS]} of {counts.total()} pass ({share:.1%}), {failures}; {seconds:.0f} s of CPU"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if not (names := _names(options)):
        sys.exit("no OpInfo entry has such a name")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    store = Store(options.results)
    tasks = list(_tasks(options, names, store))
    for backend in set(options.backends) - {"interpreter"}:  # imported once, but started only in the workers
        importlib.import_module(f"torchlower.engines.{backend}")
    for mode in {task.mode for task in tasks}:  # the first trace imports much, which the workers then inherit
        list(judge("sin", mode, "float32", ["interpreter"], 1))
    for result in run_isolated(tasks, options.jobs, options.timeout):
        store.add(result)
        if result.failed or not (options.quiet or (result.status == SKIPPED and not result.reason)):
            note = "" if result.deterministic or result.status == SKIPPED else " (values not determined)"
            print(f"{result.status:8}{result.entry} [{result.column}]{note} {result.reason}", flush=True)
    columns = [Column(m, d, b) for m in options.modes for d in options.dtypes for b in _backends(options, m)]
    found = {column: [store.results[name, column] for name in names] for column in columns}
    for column, results in found.items():
        print(_totals(column, results))
    reported = list(store.results.values() if options.write_docs else itertools.chain(*found.values()))
    if options.write_docs:
        write_docs(reported, ROOT / "docs" / "operators.md")
    return int(any(result.status == WRONG for result in reported))


if __name__ == "__main__":
    sys.exit(main())
