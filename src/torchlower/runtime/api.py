"""`torchlower.lower` and `torchlower.compile`."""

from collections.abc import Iterable, Mapping
from typing import Any

from torchlower.capture.program import Weights
from torchlower.capture.sharing import share_tensors
from torchlower.options import TargetOptions
from torchlower.runtime.compiled import CompiledFunction
from torchlower.runtime.limits import check_model
from torchlower.runtime.module import Module
from torchlower.runtime.pipeline import Decompositions, capture
from torchlower.runtime.request import Request


def lower(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: Any = "stablehlo",
    dynamic_shapes: Any = None,
    keep: Iterable[Any] = (),
    decompositions: Decompositions | None = None,
    weights: Weights = "inline",
    assertions: bool = True,
    narrow_f64: bool = False,
) -> Module:
    """Lowers a module, a function, an exported program, or a dict of them by function name, to portable MLIR."""
    request = Request.to_lower(target, keep, decompositions, TargetOptions(assertions, narrow_f64))
    models = model if isinstance(model, Mapping) else {"main": model}
    for each in models.values() if weights == "inline" else ():
        check_model(each)
    programs = {name: capture(each, args, kwargs, dynamic_shapes, weights=weights) for name, each in models.items()}
    return request.module(share_tensors(programs))


def compile(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    engine: str = "xla",
    dynamic_shapes: Any = None,
    decompositions: Decompositions | None = None,
    engine_options: Mapping[str, Any] | None = None,
    narrow_f64: bool = False,
) -> CompiledFunction:
    """A function that is called like the model, with its weights frozen and its graph tuned for the engine."""
    request = Request.to_run(engine, None, (), decompositions, TargetOptions(narrow_f64=narrow_f64), engine_options)
    program = capture(model, args, kwargs, dynamic_shapes)
    with request.reporting(program):
        return request.compile(program)
