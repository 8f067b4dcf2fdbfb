"""The `torchlower` command, and the subcommands that take a model."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
from torch.export import ExportedProgram

from torchlower import api
from torchlower.cli import models
from torchlower.cli.conform import conform
from torchlower.cli.console import EngineName, Group, working
from torchlower.cli.generate import generate
from torchlower.cli.inputs import with_inputs
from torchlower.cli.run import run
from torchlower.diagnostics import check as checking
from torchlower.diagnostics.coverage import Support, survey
from torchlower.driver.frontend import capture
from torchlower.driver.options import options_to_lower
from torchlower.engines.engine import EAGER
from torchlower.errors import LoweringError
from torchlower.serialization.saving import has_external_values, self_contained
from torchlower.targets.target import TARGETS, get_target

_SURVEYED = ("torch", "linalg-on-tensors", "tosa", "stablehlo")  # the columns of `ops`, unless it is given others
_MODEL_HELP = """\b
MODEL is one of:
  file.py:function  A function that returns a model, (model, args),
                    (model, args, kwargs), or a dict with the keys model,
                    args, kwargs and dynamic_shapes. The file is run.
  NAME or FOLDER    A Hugging Face model with safetensors weights. Text and
                    image models get example inputs.
  model.pt2         A file from torch.export.save. It can hold pickles:
                    without --trust, only those of plain tensors are opened.
                    PyTorch still evaluates the file's size expressions as
                    Python, so load no .pt2 file from a stranger.
"""


class _Target(click.ParamType):
    name = "target"

    def convert(self, value: Any, parameter: click.Parameter | None, context: click.Context | None) -> str:
        try:
            return get_target(value).name
        except LoweringError as error:
            self.fail(error.problems[0].reason, parameter, context)


def _takes_model(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.argument("model"),
        click.option(
            "-i",
            "--input",
            "inputs",
            multiple=True,
            metavar="[NAME=]SOURCE",
            help="An example input: a .npy or .safetensors file, or a shape such as 2x3x224x224 or 2x16:int64. "
            "Repeat it for each input; these replace the model's own examples.",
        ),
        click.option(
            "-d",
            "--dynamic",
            multiple=True,
            metavar="[INPUT:]AXIS[=NAME[:MIN..MAX]]",
            help="Make an axis dynamic, in one input or in all: 0, x:0=batch, 1=length:1..512. Repeatable.",
        ),
        click.option(
            "-k", "--keep", multiple=True, metavar="OPERATOR", help="Keep one whole, as aten.gelu. Repeatable."
        ),
        click.option("--narrow-f64", is_flag=True, help="Compute f64 in f32 on a target that lacks it."),
        click.option("--trust", is_flag=True, help="Unpickle whatever a .pt2 file holds, which can run any code."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _case(model: str, inputs: Sequence[str], dynamic: Sequence[str], trust: bool, meta: bool = False) -> models.Case:
    return with_inputs(models.find(model, trust=trust, meta=meta), inputs, dynamic)


def _single(case: models.Case) -> models.Case:
    if isinstance(case.model, Mapping):
        raise click.UsageError(f"this command takes one function, and the model has {', '.join(case.model)}")
    return case


_meta = click.option("--meta", is_flag=True, help="Build the model without its weights; implies external ones.")


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="torchlower")
def main() -> None:
    """Compile PyTorch programs to MLIR, run them, and find out why one fails.

    The exit status is 0 on success, 1 on a failure or a mismatch, and 2 on a wrong command line.
    """


main.add_command(run)
main.add_command(generate)
main.add_command(conform)


@main.command(epilog=_MODEL_HELP)
@click.option("--trace", type=click.Path(dir_okay=False, path_type=Path), help="Also write a Chrome trace here.")
@click.option("--explain", is_flag=True, help="First list the kernels, with what was fused into each.")
@_takes_model
def profile(trace: Path | None, explain: bool, keep: Any, narrow_f64: bool, **source: Any) -> None:
    """Time a model on the native engine, by kernel, module and source line."""
    if keep or narrow_f64:
        raise click.UsageError("--keep and --narrow-f64 shape a target's text, and the native engine reads none")
    if trace and not trace.parent.is_dir():
        raise click.UsageError(f"there is no folder {trace.parent}")
    with working("Loading the model") as now:
        case = _single(_case(**source))
        now("Compiling")
        compiled = api.compile(case.model, case.args, case.kwargs, dynamic_shapes=case.dynamic_shapes)
        now("Timing")
        has_examples = case.args or case.kwargs or not isinstance(case.model, ExportedProgram)
        args, kwargs = (case.args, case.kwargs) if has_examples else case.model.example_inputs
        measured = compiled.profile(*args, **kwargs)
    click.echo(f"{compiled.explain()}\n\n{measured}" if explain else str(measured))
    if trace:
        measured.export_chrome_trace(trace)


@main.command(epilog=_MODEL_HELP)
@click.option(
    "-t", "--target", type=_Target(), default="stablehlo", show_default=True, help=f"{', '.join(TARGETS.names())}."
)
@click.option("-o", "--output", type=click.Path(dir_okay=False, allow_dash=True), default="-", help="[default: stdout]")
@_takes_model
@click.option(
    "--weights",
    type=click.Choice(["inline", "external"]),
    help="External weights are arguments, saved in a safetensors file beside the text.  [default: inline]",
)
@_meta
@click.option("--assertions/--no-assertions", default=True, help="Emit run-time checks.  [default: on]")
def lower(
    target: str,
    output: str,
    keep: Sequence[str],
    narrow_f64: bool,
    weights: Any,
    assertions: bool,
    **source: Any,
) -> None:
    """Write a model as MLIR, with the signature that `run` needs.

    \b
      torchlower lower net.py:build -i 2x3x224x224 -d 0=batch -o net.mlir
      torchlower lower distilbert/distilgpt2 -t linalg --weights external -o gpt.mlir
    """
    if output != "-" and not Path(output).parent.is_dir():
        raise click.UsageError(f"there is no folder {Path(output).parent}")
    if output != "-" and Path(output).resolve() in {Path(name).resolve() for name in _files_read(source)}:
        raise click.UsageError(f"the output would replace {output}, which this command reads")
    with working("Loading the model") as now:
        case = _case(**source)
        now(f"Lowering to {target}")
        module = api.lower(
            case.model,
            case.args,
            case.kwargs,
            target=target,
            dynamic_shapes=case.dynamic_shapes,
            keep=keep,
            weights=weights or ("external" if source["meta"] else "inline"),
            assertions=assertions,
            narrow_f64=narrow_f64,
        )
        if output != "-":
            now(f"Writing {output}")
            module.save(output)
            return
    if has_external_values(module.record):
        raise click.UsageError("external weights are saved beside the text, so name a file with --output")
    sys.stdout.writelines(self_contained(module.record))
    sys.stdout.flush()


def _files_read(source: Mapping[str, Any]) -> list[str]:
    return [source["model"], source["model"].rpartition(":")[0], *(s.rpartition("=")[2] for s in source["inputs"])]


@main.command(epilog=_MODEL_HELP)
@click.option("-e", "--engine", type=EngineName(), help="[default: the target's own, or that of compile]")
@click.option("--fallback", type=EngineName(EAGER), help="Run the operators that the engine does not take there.")
@click.option("-t", "--target", type=_Target(), help="Check this target's portable module, not the tuned one.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="A share of each tensor's largest magnitude.  [default: 1e-4 for f32, 2e-2 for f16 and bf16]",
)
@_takes_model
def check(
    engine: str | None,
    fallback: str | None,
    target: str | None,
    tolerance: float | None,
    keep: Any,
    narrow_f64: bool,
    **source: Any,
) -> None:
    """Compare a compiled model with eager PyTorch.

    On a mismatch, name the first operator that diverges, its source line, and whether the rule, the target or the
    engine is at fault.
    """
    with working("Loading the model") as now:
        case = _single(_case(**source))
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


@main.command(epilog=_MODEL_HELP)
@click.option(
    "-t",
    "--target",
    "targets",
    type=_Target(),
    multiple=True,
    help="Show only this target, and fail if it refuses an operator. Repeatable.",
)
@_takes_model
@_meta
def ops(targets: Sequence[str], keep: Sequence[str], narrow_f64: bool, **source: Any) -> None:
    """List a model's operators, with their support on each target."""
    shown = list(dict.fromkeys(targets)) or list(_SURVEYED)
    lowerings = [options_to_lower(target, keep=keep, narrow_f64=narrow_f64) for target in shown]
    with working("Loading the model") as now:
        case = _single(_case(**source))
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
