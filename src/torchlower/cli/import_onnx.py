"""`torchlower-import-onnx`, which is spelt like `torch-mlir-import-onnx`."""

import sys
from pathlib import Path
from typing import Any

import click

from torchlower.cli.console import Command
from torchlower.frontends.onnx import require_onnx
from torchlower.serialization.files import replacing

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_NO_EFFECT = "Accepted for torch-mlir's scripts; it has no effect."


@click.command(cls=Command, context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("input_file", type=click.Path(path_type=Path))
@click.option("-o", "output", type=click.Path(dir_okay=False, allow_dash=True), default="-", help="[default: stdout]")
@click.option("--no-verify", is_flag=True, help="Do not hold the nodes to ONNX's schemas.")
@click.option("--data-prop/--no-data-prop", default=True, help="Follow values when inferring shapes.  [default: on]")
@click.option("--clear-domain/--no-clear-domain", help="Put every node in the default domain first.")
@click.option("--data-dir", type=_FOLDER, help="Where external data lies.  [default: the model's folder]")
@click.option("--opset-version", type=int, help="Convert the model to this opset first.")
@click.option("--keep-temps", is_flag=True, help=_NO_EFFECT)
@click.option("--temp-dir", type=_FOLDER, help=_NO_EFFECT)
@click.option("--disable-function-expansion-allowlist", is_flag=True, help=_NO_EFFECT)
def main(
    input_file: Path,
    output: str,
    no_verify: bool,
    data_prop: bool,
    clear_domain: bool,
    data_dir: Path | None,
    opset_version: int | None,
    **_: Any,
) -> None:
    """Write an ONNX model as MLIR, with a `torch.operator "onnx.NAME"` for each node.

    torchlower-opt lowers that text with torch-onnx-to-torch-backend-pipeline. `torchlower lower` does both steps.
    """
    require_onnx()
    from torchlower.frontends.onnx import model
    from torchlower.frontends.onnx.dialect import inference, writing

    if output != "-" and Path(output).resolve() == input_file.resolve():
        raise click.UsageError(f"the output would replace {output}, which this command reads")
    loaded = model.read(input_file, data_dir)
    if opset_version:
        loaded.proto = model.converted(loaded.proto, opset_version, str(input_file))
    for node in loaded.proto.graph.node if clear_domain else ():
        node.ClearField("domain")
    text = writing.write(inference.with_types(loaded, verify=not no_verify, follow_values=data_prop))
    if output == "-":
        sys.stdout.writelines(text.chunks())
        return
    with replacing(Path(output)) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(text.chunks())


if __name__ == "__main__":
    main()
