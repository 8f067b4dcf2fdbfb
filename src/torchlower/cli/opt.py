"""`torchlower-opt`, which is spelt like `torch-mlir-opt`."""

import argparse
import contextlib
import io
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from torchlower.driver.module import Module
from torchlower.driver.torch_mlir_pipelines import Pass, parse_pipeline, read_module, run_passes
from torchlower.errors import LoweringError, MissingExtraError
from torchlower.serialization.envelope import encoding_of
from torchlower.serialization.files import replacing

_STANDARD_STREAM = "-"
_PEEK, _BYTECODE = 1 << 16, b"ML\xefR"
_MLIR_START = re.compile(r'module\b|[#!%][\w.$-]+\s*[=:,]|\{-#|[a-z_]\w*\.\w+\s|"\w+\.[\w.]+"\s*\(')
_DESCRIPTION = """Lowers a Torch-dialect file, as text or bytecode, that torchlower or torch-mlir wrote.
Every option takes one dash or two."""
_EPILOGUE = """passes, which go in -pass-pipeline or are given as flags, as in -NAME or -NAME='option=value':
  torchdynamo-export-to-torch-backend-pipeline{backend-legal-ops=aten.gelu,... decompose-complex-ops=true}
  torch-function-to-torch-backend-pipeline, which is the same
  torch-backend-to-linalg-on-tensors-backend-pipeline{allow-non-finites=true}
  torch-backend-to-stablehlo-backend-pipeline{allow-non-finites=true}
  torch-backend-to-tosa-backend-pipeline{allow-non-finites=true}

example:
  torchlower-opt -pass-pipeline='builtin.module(torch-backend-to-stablehlo-backend-pipeline)' model.mlir"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "torchlower-opt",
        description=_DESCRIPTION,
        epilog=_EPILOGUE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("file", nargs="?", default=_STANDARD_STREAM, help="the input; standard input by default")
    add("-o", "--o", dest="output", metavar="FILE", default=_STANDARD_STREAM, help="standard output by default")
    add("--pass-pipeline", metavar="PIPELINE", help="the passes to run, as in 'builtin.module(PASS,...)'")
    add("--mlir-print-ir-after-all", action="store_true", help="print the module to standard error after each pass")
    add("--mlir-disable-threading", action="store_true", help="passes always run on one thread")
    add("--mlir-print-debuginfo", action="store_true", help="print each operation's source location")
    add("--mlir-print-op-generic", action="store_true", help="print operations in the generic form")
    add("--mlir-elide-elementsattrs-if-larger", type=int, metavar="N", help="leave out constants of over N elements")
    add("--emit-bytecode", action="store_true", help="write MLIR bytecode in place of text")
    return parser


def _parse(words: Sequence[str]) -> tuple[Any, list[Pass]]:
    """Any flag that is not an option is taken for a pass, so that one which does not exist is refused by name."""
    parser, options, passes = _parser(), [], []
    known = {flag.lstrip("-") for action in parser._actions for flag in action.option_strings}
    for word in words:
        name, _, value = word.lstrip("-").partition("=")
        if not word.startswith("-") or not name or word == "-h":
            options.append(word)
        elif name in known:
            options.append(f"--{word.lstrip('-')}")
        else:
            passes.append(Pass.parse(name, value))
    arguments = parser.parse_args(options)
    if arguments.pass_pipeline is not None and passes:
        parser.error("give passes either in -pass-pipeline or as flags, not both")
    return arguments, passes or parse_pipeline(arguments.pass_pipeline or "")


def _printed(module: Module, arguments: Any) -> memoryview:
    """Into memory, since MLIR ends the process when a write fails."""
    file = io.BytesIO()
    if arguments.emit_bytecode:
        module.operation.write_bytecode(file)
    else:
        limit, generic = arguments.mlir_elide_elementsattrs_if_larger, arguments.mlir_print_op_generic
        located = arguments.mlir_print_debuginfo
        module.operation.print(limit, enable_debug_info=located, file=file, binary=True, print_generic_op_form=generic)
    return file.getbuffer()


def _read(file: BinaryIO, name: str) -> str | bytes:
    head = file.read(_PEEK)
    if head.startswith(_BYTECODE):
        return head + file.read()
    encoding = encoding_of(head)
    start = re.sub(r"//[^\r\n]*", "", head.decode(encoding, errors="replace")).lstrip()
    if start and not _MLIR_START.match(start):
        raise LoweringError(f"{name} is not MLIR, as text or bytecode: it starts with {start[:20]!r}", "read")
    return (head + file.read()).decode(encoding, errors="replace")


def _run(words: Sequence[str]) -> None:
    arguments, passes = _parse(words)
    from_pipe = arguments.file == _STANDARD_STREAM
    name = "<stdin>" if from_pipe else arguments.file
    with contextlib.nullcontext(sys.stdin.buffer) if from_pipe else open(name, "rb") as file:
        module = read_module(_read(file, name), name)
    run_passes(module, passes, arguments.mlir_print_ir_after_all)
    if arguments.output == _STANDARD_STREAM:
        sys.stdout.buffer.write(_printed(module, arguments))
        sys.stdout.buffer.flush()
    else:
        with replacing(Path(arguments.output)) as draft:
            draft.write_bytes(_printed(module, arguments))


def main(words: Sequence[str] | None = None) -> int:
    try:
        _run(sys.argv[1:] if words is None else words)
    except (LoweringError, MissingExtraError, OSError) as error:
        print(f"torchlower-opt: error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
