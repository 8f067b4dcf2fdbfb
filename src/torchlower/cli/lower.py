"""`torchlower lower`."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from torchlower import api
from torchlower.cli.console import working
from torchlower.cli.model_options import MODEL_HELP, TargetName, find_case, meta_option, takes_model
from torchlower.serialization.saving import has_external_values, self_contained
from torchlower.targets.target import TARGETS


@click.command(epilog=MODEL_HELP)
@click.option(
    "-t", "--target", type=TargetName(), default="stablehlo", show_default=True, help=f"{', '.join(TARGETS.names())}."
)
@click.option("-o", "--output", type=click.Path(dir_okay=False, allow_dash=True), default="-", help="[default: stdout]")
@takes_model
@click.option(
    "--weights",
    type=click.Choice(["inline", "external", "parameters"]),
    help="External weights are arguments, saved in a safetensors file beside the text; parameters are "
    "read from that file by IREE.  [default: inline]",
)
@meta_option
@click.option("--assertions/--no-assertions", default=True, help="Emit run-time checks.  [default: on]")
@click.option("--plain", is_flag=True, help="Write textbook MLIR, with no engine's workarounds.")
@click.option("--outline", is_flag=True, help="Make repeated layers one function.")
@click.option("--quantized-types", is_flag=True, help="Write quantized tensors with !quant.uniform types.")
def lower(
    target: str,
    output: str,
    keep: Sequence[str],
    narrow_f64: bool,
    weights: Any,
    assertions: bool,
    plain: bool,
    outline: bool,
    quantized_types: bool,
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
        case = find_case(**source)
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
            plain=plain,
            outline=outline,
            quantized_types=quantized_types,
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
