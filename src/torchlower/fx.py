"""The entry points of torch-mlir's `fx`, with its names, arguments and defaults."""

import dataclasses
import warnings
from typing import Any

import torch

from torchlower.compiler_utils import OutputType, show_stage
from torchlower.driver.decomposition import for_raw, with_table
from torchlower.driver.frontend import capture
from torchlower.driver.limits import check_model
from torchlower.driver.module import Module
from torchlower.driver.options import options_to_lower
from torchlower.driver.programs import make_module
from torchlower.driver.torch_mlir_pipelines import PASS_OF_TARGET, print_after
from torchlower.errors import LoweringError
from torchlower.extras.fx_decomp_util import get_decomposition_table
from torchlower.frontends.pytorch.capture.importers import import_graph
from torchlower.frontends.pytorch.capture.program import Program
from torchlower.options import CompileOptions, Decompositions

__all__ = ["OutputType", "export_and_import", "get_decomposition_table", "stateless_fx_import"]


def export_and_import(
    f: Any,
    *args: Any,
    output_type: str | OutputType = OutputType.RAW,
    fx_importer: None = None,
    dynamic_shapes: Any = None,
    strict: bool = False,
    experimental_support_mutation: bool = False,
    import_symbolic_shape_expressions: bool = False,
    hooks: None = None,
    decomposition_table: Decompositions | None = None,
    func_name: str = "main",
    enable_graph_printing: bool = False,
    verbose: bool = False,
    enable_ir_printing: bool = False,
    backend_legal_ops: list[str] | None = None,
    allow_non_finites: bool = True,
    **kwargs: Any,
) -> Module:
    """Lowers a module, a function or an exported program. `args` and `kwargs` are its example inputs."""
    _refuse_importer(fx_importer, hooks)
    options = options_to_lower(
        OutputType.get(output_type),
        keep=backend_legal_ops,
        infinities=allow_non_finites,
        shape_expressions=import_symbolic_shape_expressions,
    )
    options = with_table(options, decomposition_table)
    check_model(f)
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
    if enable_graph_printing:
        print(for_raw(program, options).graph.python_code("self", verbose=True).src.strip())
    return _lower(options, func_name, program, verbose, enable_ir_printing)


def stateless_fx_import(
    gm: torch.fx.GraphModule,
    output_type: str | OutputType = OutputType.RAW,
    fx_importer: None = None,
    hooks: None = None,
    model_name: str = "main",
    enable_graph_printing: bool = False,
    verbose: bool = False,
    enable_ir_printing: bool = False,
    backend_legal_ops: list[str] | None = None,
    allow_non_finites: bool = True,
) -> Module:
    """Lowers a graph such as `torch.compile` gives to a back end. No decomposition table is applied to it."""
    _refuse_importer(fx_importer, hooks)
    options = options_to_lower(
        OutputType.get(output_type), keep=backend_legal_ops, infinities=allow_non_finites, table={}
    )
    if enable_graph_printing:
        gm.print_readable()
    return _lower(options, model_name, import_graph(gm), verbose, enable_ir_printing)


def _refuse_importer(fx_importer: object, hooks: object) -> None:
    if fx_importer is not None:
        raise LoweringError(
            "fx_importer is an object of torch-mlir's own, which torchlower has no use for. To put several functions "
            'in one module, call torchlower.lower({"first": exported_a, "second": exported_b})',
            "options",
        )
    if hooks is not None:
        raise LoweringError(
            "hooks work on torch-mlir's own importer, which torchlower does not have. To keep weights out of the text, "
            'call torchlower.lower(model, args, weights="external"); to replace an operator, give decomposition_table=',
            "options",
        )


def _lower(options: CompileOptions, name: str, program: Program, verbose: bool, print_ir: bool) -> Module:
    """The earlier stages are made only to be shown, so that printing never changes the result."""
    is_lowered = options.target in PASS_OF_TARGET
    stages = list(dict.fromkeys([OutputType.RAW.value, *([OutputType.TORCH.value] * is_lowered), options.target]))
    for target in stages if verbose or print_ir else stages[-1:]:
        try:
            module = make_module({name: program}, dataclasses.replace(options, target=target))
        except LoweringError as error:
            if target == options.target:
                raise
            warnings.warn(f"the '{target}' stage cannot be shown: {error}", stacklevel=3)
            continue
        if verbose:
            show_stage(module)
        if print_ir and target in PASS_OF_TARGET:
            print_after(PASS_OF_TARGET[target], module)
    return module
