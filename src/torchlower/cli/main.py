"""The `torchlower` command, and the subcommands that take a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from torch.export import ExportedProgram

from torchlower import api
from torchlower.cli.build import build
from torchlower.cli.conform import conform
from torchlower.cli.console import EngineName, Group, working
from torchlower.cli.generate import generate
from torchlower.cli.lower import lower
from torchlower.cli.model_options import MODEL_HELP, TargetName, find_case, meta_option, single_function, takes_model
from torchlower.cli.run import run
from torchlower.diagnostics import check as checking
from torchlower.diagnostics.coverage import Support, survey
from torchlower.driver.frontend import capture
from torchlower.driver.options import options_to_lower
from torchlower.engines.engine import EAGER
from torchlower.frontends.onnx import is_onnx

_SURVEYED = ("torch", "linalg-on-tensors", "tosa", "stablehlo")  # the columns of `ops`, unless it is given others


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="torchlower")
def main() -> None:
    """Compile PyTorch programs to MLIR, run them, and find out why one fails.

    The exit status is 0 on success, 1 on a failure or a mismatch, and 2 on a wrong command line.
    """


main.add_command(lower)
main.add_command(run)
main.add_command(build)
main.add_command(generate)
main.add_command(conform)


@main.command(epilog=MODEL_HELP)
@click.option("--trace", type=click.Path(dir_okay=False, path_type=Path), help="Also write a Chrome trace here.")
@click.option("--explain", is_flag=True, help="First list the kernels, with what was fused into each.")
@takes_model
def profile(trace: Path | None, explain: bool, keep: Any, narrow_f64: bool, **source: Any) -> None:
    """Time a model on the native engine, by kernel, module and source line."""
    if keep or narrow_f64:
        raise click.UsageError("--keep and --narrow-f64 shape a target's text, and the native engine reads none")
    if trace and not trace.parent.is_dir():
        raise click.UsageError(f"there is no folder {trace.parent}")
    with working("Loading the model") as now:
        case = single_function(find_case(**source))
        now("Compiling")
        compiled = api.compile(case.model, case.args, case.kwargs, dynamic_shapes=case.dynamic_shapes)
        now("Timing")
        has_examples = case.args or case.kwargs or not isinstance(case.model, ExportedProgram)
        args, kwargs = (case.args, case.kwargs) if has_examples else case.model.example_inputs
        if is_onnx(case.model):
            from torchlower.frontends.onnx.reference import examples_for

            args, kwargs = (), examples_for(case.model, args, kwargs, case.dynamic_shapes)
        measured = compiled.profile(*args, **kwargs)
    click.echo(f"{compiled.explain()}\n\n{measured}" if explain else str(measured))
    if trace:
        measured.export_chrome_trace(trace)


@main.command(epilog=MODEL_HELP)
@click.option("-e", "--engine", type=EngineName(), help="[default: the target's own, or that of compile]")
@click.option("--fallback", type=EngineName(EAGER), help="Run the operators that the engine does not take there.")
@click.option("-t", "--target", type=TargetName(), help="Check this target's portable module, not the tuned one.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="A share of each tensor's largest magnitude.  [default: 1e-4 for f32, 2e-2 for f16 and bf16]",
)
@takes_model
def check(
    engine: str | None,
    fallback: str | None,
    target: str | None,
    tolerance: float | None,
    keep: Any,
    narrow_f64: bool,
    **source: Any,
) -> None:
    """Compare a compiled model with eager PyTorch, or an ONNX model with ONNX Runtime.

    On a mismatch, name the first operator that diverges, its source line, and whether the rule, the target or the
    engine is at fault.
    """
    with working("Loading the model") as now:
        case = single_function(find_case(**source))
        now("Compiling and comparing")
        report = checking.check(
            case.model,
            case.args,
            case.kwargs,
            engine=engine,
            fallback=fallback,
            target=target,
            dynamic_shapes=case.dynamic_shapes,
            keep=keep,
            narrow_f64=narrow_f64,
            tolerance=tolerance,
        )
    click.echo(str(report))
    if not report:
        raise click.exceptions.Exit(1)


@main.command(epilog=MODEL_HELP)
@click.option(
    "-t",
    "--target",
    "targets",
    type=TargetName(),
    multiple=True,
    help="Show only this target, and fail if it refuses an operator. Repeatable.",
)
@takes_model
@meta_option
def ops(targets: Sequence[str], keep: Sequence[str], narrow_f64: bool, **source: Any) -> None:
    """List a model's operators, with their support on each target."""
    shown = list(dict.fromkeys(targets)) or list(_SURVEYED)
    lowerings = [options_to_lower(target, keep=keep, narrow_f64=narrow_f64) for target in shown]
    with working("Loading the model") as now:
        case = single_function(find_case(**source))
        now("Capturing")
        weights: Any = "external" if source["meta"] else "inline"
        program = capture(case.model, case.args, case.kwargs, case.dynamic_shapes, weights=weights)
        table = survey(program, lowerings, lambda operator: now(f"Lowering {operator}"))
    _print_table(table, shown)
    if targets and any(support.refusals for support in table):
        raise click.exceptions.Exit(1)


def _print_table(table: Sequence[Support], targets: Sequence[str]) -> None:
    rows = [["operator", "uses", *targets]]
    rows += [[s.operator, str(s.uses), *("no" if t in s.refusals else "yes" for t in targets)] for s in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        click.echo("  ".join(click.style(c, fg="red") if c.strip() == "no" else c for c in cells).rstrip())
    for support in table:
        for problem in dict.fromkeys(support.refusals.values()):
            refusing = [target for target, other in support.refusals.items() if other == problem]
            click.echo(f"\n{', '.join(refusing)}: {problem}")
