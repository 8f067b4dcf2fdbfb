"""`torchlower conform`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from torchlower.cli.console import EngineName
from torchlower.diagnostics.conformance import summary
from torchlower.diagnostics.conformance.backends import Backend
from torchlower.diagnostics.conformance.results import CRASH, WRONG, Result, Store
from torchlower.engines.engine import EAGER

_MODES = ("primitives", "forward", "gradient", "dynamic", "large")
_DTYPES = ("float32", "bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float64", "complex64")
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("patterns", nargs=-1, metavar="[PATTERN]...")
@click.option("-e", "--engine", "engines", type=EngineName(), multiple=True, required=True, help="Repeatable.")
@click.option("--fallback", type=EngineName(EAGER), help="Run the operators that the engine does not take there.")
@click.option("--portable", is_flag=True, help="Run the text of `lower`, and not what `compile` tunes.")
@click.option("-k", "--filter", "filters", multiple=True, metavar="PATTERN", help="Another way to give a pattern.")
@click.option("--exclude", multiple=True, metavar="PATTERN", help="Entries to leave out. Repeatable.")
@click.option(
    "-m",
    "--mode",
    "modes",
    type=click.Choice(_MODES),
    multiple=True,
    help="Repeatable.  [default: primitives, forward]",
)
@click.option("--dtype", "dtypes", type=click.Choice(_DTYPES), multiple=True, help="Repeatable.  [default: float32]")
@click.option("--samples", type=click.IntRange(0), default=2, show_default=True, help="Of each entry; 0 runs all.")
@click.option("--every", type=click.IntRange(1), default=1, metavar="N", help="Take every Nth entry.")
@click.option("-j", "--jobs", type=click.IntRange(1), default=1, show_default=True, help="Processes to run in.")
@click.option("--timeout", type=click.FloatRange(0), default=300, show_default=True, help="Seconds for one result.")
@click.option("--junit", type=_FILE, help="Write the results to this JUnit XML file.")
@click.option("--results", type=_FILE, help="Append each result to this file of JSON lines.")
@click.option("--resume", is_flag=True, help="Skip what the results file holds, unless it failed.")
@click.option("-q", "--quiet", is_flag=True, help="List only the operators that fail.")
def conform(
    patterns: Sequence[str],
    engines: Sequence[str],
    fallback: str | None,
    portable: bool,
    filters: Sequence[str],
    exclude: Sequence[str],
    modes: Sequence[str],
    dtypes: Sequence[str],
    samples: int,
    every: int,
    jobs: int,
    timeout: float,
    junit: Path | None,
    results: Path | None,
    resume: bool,
    quiet: bool,
) -> None:
    """Test an engine on every primitive, and on PyTorch's OpInfo database.

    A PATTERN chooses entries by name, as in add, 'linalg.*' or '*pool*'. The status is 1 if a result is wrong or the
    engine crashes. A refusal that gives its reason is listed, and is no failure.

    \b
      torchlower conform --engine mine --junit report.xml
      torchlower conform --engine xla --mode gradient '*conv*'
    """
    from torchlower.diagnostics.conformance import suite  # OpInfo takes seconds to import

    if junit and not junit.parent.is_dir():
        raise click.UsageError(f"there is no folder {junit.parent}")
    backends = [Backend(engine, portable, fallback) for engine in dict.fromkeys(engines)]
    for backend in backends:
        backend.options()  # a missing extra is one error, and not one for each entry
    chosen = [*patterns, *filters] or ["*"]
    selection = suite.Selection(
        backends, modes or _MODES[:2], dtypes or _DTYPES[:1], chosen, exclude, every, samples or None
    )
    tasks, store = list(selection.tasks()), Store(results)
    if not tasks:
        raise click.UsageError(f"no entry is named {' or '.join(chosen)}")
    done = {key for key, result in store.results.items() if resume and not result.failed}
    due = [
        replace(task, backends=left)
        for task in tasks
        if (left := tuple(b for b, key in zip(task.backends, suite.keys_of(task), strict=True) if key not in done))
    ]
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False)
    # No thread redraws it, since the workers are forked.
    with Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, transient=True, disable=not sys.stderr.isatty()
    ) as progress:
        bar = progress.add_task("", total=sum(len(task.backends) for task in due))

        def advance(result: Result) -> None:
            progress.update(bar, advance=1, description=result.entry, refresh=True)

        suite.run(due, store, jobs, timeout, advance)
    found = [store.results[key] for task in tasks for key in suite.keys_of(task)]
    for line in (*summary.by_operator(found, everything=not quiet), *summary.totals(found)):
        click.echo(line)
    if junit:
        summary.write_junit(found, junit)
    if any(result.status in (WRONG, CRASH) for result in found):
        raise click.exceptions.Exit(1)
