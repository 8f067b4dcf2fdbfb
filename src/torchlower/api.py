"""`torchlower.lower` and `torchlower.compile`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch.utils import _pytree as pytree

from torchlower.distributed.placing import named_parameters, place, require_xla
from torchlower.driver.limits import check_model
from torchlower.driver.module import Module
from torchlower.driver.pipeline import Decompositions, capture
from torchlower.driver.request import Request
from torchlower.frontends.pytorch.capture.program import Program, Weights
from torchlower.frontends.pytorch.capture.sharing import share_tensors
from torchlower.options import TargetOptions
from torchlower.runtime import processes
from torchlower.runtime.compiled import CompiledFunction
from torchlower.serialization.weights import require_values
from torchlower.sharding import Sharding, mesh_axes, parameter_splits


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
    sharding: Sharding | None = None,
) -> Module:
    """Lowers a module, a function, an exported program, or a dict of them by function name, to portable MLIR."""
    request = Request.to_lower(target, keep, decompositions, TargetOptions(assertions, narrow_f64))
    models = model if isinstance(model, Mapping) else {"main": model}
    for each in models.values() if weights == "inline" else ():
        check_model(each)
    require_xla(sharding, request.target)
    if sharding is None:
        programs = {name: capture(each, args, kwargs, dynamic_shapes, weights=weights) for name, each in models.items()}
        return request.module(share_tensors(programs))
    splits = parameter_splits(sharding, [pair for each in models.values() for pair in named_parameters(each)])
    held: Weights = "external" if weights == "inline" else weights
    programs = {name: capture(each, args, kwargs, dynamic_shapes, weights=held) for name, each in models.items()}
    programs = {name: place(program, sharding, splits) for name, program in share_tensors(programs).items()}
    constants = frozenset(name for program in programs.values() for name in program.tensors if weights == "inline")
    return replace(request, constants=constants).module(programs)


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
    winograd: bool = True,
    sharding: Sharding | None = None,
) -> CompiledFunction:
    """A function that is called like the model, with its weights frozen and its graph tuned for the engine."""
    request = Request.to_run(engine, None, (), decompositions, TargetOptions(narrow_f64=narrow_f64), engine_options)
    request = replace(request, winograd=winograd)
    require_xla(sharding, request.target)
    if sharding is None:
        program = capture(model, args, kwargs, dynamic_shapes)
    else:
        program, constants = _capture_sharded(model, args, kwargs, dynamic_shapes, sharding)
        request = replace(request, constants=constants)
    with request.reporting(program):
        return request.compile(program)


def _capture_sharded(
    model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any, sharding: Sharding
) -> tuple[Program, frozenset[str]]:
    """Weights that are sharded become copies on the devices. The names are those of the others, which are folded."""
    parameters = named_parameters(model)
    splits, examples = parameter_splits(sharding, parameters), (args, dict(kwargs or {}))
    mesh = processes.mesh_for(mesh_axes(sharding), pytree.tree_leaves((examples, parameters)))
    args, kwargs = processes.whole_examples(mesh, sharding, examples)
    program = place(capture(model, args, kwargs, dynamic_shapes, weights="external"), sharding, splits)
    require_values({"main": program.tensors})
    processes.require_equal(mesh, program.tensors)
    weights = {slot.name: slot.split for slot in program.signature.arguments if slot.kind == "weight"}
    shards = {name: processes.own_part(mesh, program.tensors[name], split) for name, split in weights.items() if split}
    return replace(program, tensors={**program.tensors, **shards}), frozenset(weights.keys() - shards.keys())
