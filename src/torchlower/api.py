"""`torchlower.lower` and `torchlower.compile`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, cast

from torchlower.collector import collecting_rarely
from torchlower.distributed.capturing import capture_to_lower, capture_to_run
from torchlower.distributed.placing import named_parameters
from torchlower.driver.frontend import capture
from torchlower.driver.limits import check_model
from torchlower.driver.module import Module
from torchlower.driver.options import options_to_lower, options_to_run
from torchlower.driver.programs import make_callable, make_module
from torchlower.errors import LoweringError
from torchlower.frontends.onnx import is_onnx, require_onnx
from torchlower.frontends.pytorch.capture.program import Weights
from torchlower.frontends.pytorch.capture.recorder import TRACING_LOCK
from torchlower.frontends.pytorch.capture.sharing import share_tensors
from torchlower.generation import capture_generator, is_generator
from torchlower.options import Decompositions
from torchlower.runtime.compiled import CompiledFunction
from torchlower.runtime.likeness import Likeness
from torchlower.sharding import Sharding


@collecting_rarely()
def lower(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: Any = "stablehlo",
    dynamic_shapes: Any = None,
    keep: Iterable[Any] = (),
    decompositions: Decompositions | None = None,
    weights: Weights | Literal["parameters"] = "inline",
    assertions: bool = True,
    narrow_f64: bool = False,
    sharding: Sharding | None = None,
    plain: bool = False,
    outline: bool = False,
    quantized_types: bool = False,
) -> Module:
    """Lowers a module, a function, an exported program, an ONNX model, a dict of those, or a generator, to MLIR."""
    options = options_to_lower(
        target,
        keep=keep,
        sharded=sharding is not None,
        decompositions=decompositions,
        assertions=assertions,
        narrow_f64=narrow_f64,
        plain=plain,
        outline=outline,
        quantized_types=quantized_types,
        named_parameters=weights == "parameters",
    )
    weights = "external" if weights == "parameters" else weights
    if is_generator(model):
        if sharding is not None:
            raise LoweringError("a generator cannot be sharded", "options")
        return make_module(*capture_generator(model, args, kwargs, dynamic_shapes, weights, options))
    models = model if isinstance(model, Mapping) else {"main": model}
    _refuse_sharded_onnx(models.values(), sharding)
    for each in models.values() if weights == "inline" else ():
        check_model(each)
    if sharding is not None:
        programs, constants = capture_to_lower(models, args, kwargs, dynamic_shapes, weights, sharding)
        return make_module(programs, replace(options, constants=constants))
    programs = {name: capture(each, args, kwargs, dynamic_shapes, weights=weights) for name, each in models.items()}
    return make_module(share_tensors(programs), options)


@collecting_rarely()
def compile(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    engine: str | None = None,
    dynamic_shapes: Any = None,
    decompositions: Decompositions | None = None,
    engine_options: Mapping[str, Any] | None = None,
    narrow_f64: bool = False,
    winograd: bool = True,
    sharding: Sharding | None = None,
    fallback: str | None = None,
    check_indices: bool = True,
    quantize: str | None = None,
) -> CompiledFunction:
    """A function that is called like the model, with its weights frozen and its graph tuned for the engine."""
    if is_generator(model):
        raise LoweringError("a generator is compiled already; call it, or compile its model", "options")
    options = options_to_run(
        engine,
        examples=(args, kwargs, named_parameters(model)),
        engine_options=engine_options,
        fallback=fallback,
        sharded=sharding is not None,
        decompositions=decompositions,
        narrow_f64=narrow_f64,
        winograd=winograd,
        check_indices=check_indices,
        quantize=quantize,
    )
    if is_onnx(model):
        _refuse_sharded_onnx([model], sharding)
        require_onnx()
        from torchlower.driver.onnx_function import OnnxFunction

        return cast(CompiledFunction, OnnxFunction(model, args, kwargs, dynamic_shapes, options))
    if sharding is None:
        program = capture(model, args, kwargs, dynamic_shapes)
    else:
        program, constants = capture_to_run(model, args, kwargs, dynamic_shapes, sharding)
        options = replace(options, constants=constants)
    function = make_callable(program, options)
    with TRACING_LOCK:
        function.likeness = Likeness.of(model)
    return function


def _refuse_sharded_onnx(models: Iterable[Any], sharding: Sharding | None) -> None:
    if sharding is not None and any(map(is_onnx, models)):
        raise LoweringError("an ONNX model cannot be sharded", "options")
