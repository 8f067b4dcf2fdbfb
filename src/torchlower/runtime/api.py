"""`torchlower.lower` and `torchlower.compile`."""

from collections.abc import Iterable, Mapping
from typing import Any

from torchlower.capture.program import Weights
from torchlower.engines import get_engine
from torchlower.options import TargetOptions, canonical_target
from torchlower.runtime.compiled import CompiledFunction
from torchlower.runtime.compiler import Compiler, EngineChoice
from torchlower.runtime.module import Contents, Module
from torchlower.runtime.pipeline import Decompositions, capture, decomposition_policy, to_function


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
    target, policy = canonical_target(target), decomposition_policy(keep, decompositions)
    models = model if isinstance(model, Mapping) else {"main": model}
    programs = {name: capture(each, args, kwargs, dynamic_shapes, weights=weights) for name, each in models.items()}
    functions = {name: to_function(program, policy) for name, program in programs.items()}
    return Module(Contents.of_functions(functions, target, TargetOptions(assertions, narrow_f64)))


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
    get_engine(engine, engine_options)  # a missing extra or a wrong option should not wait for the capture
    function = to_function(capture(model, args, kwargs, dynamic_shapes), decomposition_policy((), decompositions))
    compiler = Compiler(function, EngineChoice(engine, engine_options), TargetOptions(narrow_f64=narrow_f64))
    return CompiledFunction(function.signature, function.tensors, compiler)
