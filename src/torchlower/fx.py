"""The entry points of torch-mlir's `fx`, with its names, arguments and defaults."""

import warnings
from typing import Any

import torch

from torchlower.capture.importers import import_graph
from torchlower.compiler_utils import OutputType
from torchlower.options import TargetOptions
from torchlower.runtime.module import Contents, Module
from torchlower.runtime.pipeline import Decompositions, capture, decomposition_policy, to_function

__all__ = ["OutputType", "export_and_import", "stateless_fx_import"]


def export_and_import(
    f: Any,
    *args: Any,
    output_type: str | OutputType = OutputType.RAW,
    dynamic_shapes: Any = None,
    strict: bool = False,
    experimental_support_mutation: bool = False,
    decomposition_table: Decompositions | None = None,
    func_name: str = "main",
    backend_legal_ops: list[str] | None = None,
    **kwargs: Any,
) -> Module:
    program = capture(
        f, args, kwargs, dynamic_shapes, state="arguments" if experimental_support_mutation else "frozen", strict=strict
    )
    frozen = [slot.name for slot in program.signature.results if slot.kind == "state"]
    if frozen and not experimental_support_mutation:
        warnings.warn(
            f"the program writes {', '.join(frozen)}: the present values are frozen in, and the new ones are the "
            "leading results; experimental_support_mutation=True passes them as arguments",
            stacklevel=2,
        )
    function = to_function(program, decomposition_policy(backend_legal_ops or (), decomposition_table))
    return Module(Contents.of_functions({func_name: function}, OutputType.get(output_type).value, TargetOptions()))


def stateless_fx_import(
    gm: torch.fx.GraphModule, output_type: str | OutputType = OutputType.RAW, *, model_name: str = "main"
) -> Module:
    return Module(
        Contents.of_functions(
            {model_name: to_function(import_graph(gm))}, OutputType.get(output_type).value, TargetOptions()
        )
    )
