"""Writes a `Sharding` into a program's signature."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from torchlower.driver.pipeline import Function
from torchlower.errors import LoweringError
from torchlower.frontends.pytorch.capture.program import Program
from torchlower.ir import Value, ops, sizes
from torchlower.ir.builder import building
from torchlower.ir.requirements import Requirement
from torchlower.options import MeshAxes, Split
from torchlower.passes.rewrite import inline
from torchlower.passes.simplify import simplify
from torchlower.sharding import Sharding, check_divides, input_splits, mesh_axes, piece_count
from torchlower.signature import Slot
from torchlower.targets.stablehlo.sharding import CONSTRAINT
from torchlower.tensors import to_array


def require_xla(sharding: Sharding | None, target: str) -> None:
    if sharding is not None and mesh_axes(sharding) and target != "stablehlo":
        raise LoweringError(f"only StableHLO on XLA can be sharded, and this is {target}", "options")


def named_parameters(model: Any) -> list[tuple[str, torch.Tensor]]:
    owner = getattr(model, "__self__", model)
    if isinstance(owner, ExportedProgram):
        return list(owner.named_parameters())
    return list(owner.named_parameters(remove_duplicate=False)) if isinstance(owner, torch.nn.Module) else []


def place(program: Program, sharding: Sharding, held: Mapping[int, Split]) -> Program:
    """`held` has the split of weights and state by `id`. New state lies as the old did, and other results are whole."""
    signature, mesh = program.signature, mesh_axes(sharding)
    inputs = [slot for slot in signature.arguments if slot.kind == "input" and not slot.is_number]
    splits = dict(zip(inputs, input_splits(sharding, [(slot.name, slot.type.rank) for slot in inputs]), strict=True))
    for slot in signature.arguments:
        if slot.kind != "input":
            splits[slot] = held.get(id(program.tensors[slot.name]), ())
    arguments = tuple(replace(slot, split=splits.get(slot, ())) for slot in signature.arguments)
    by_name = {(slot.kind, slot.name): slot.split for slot in arguments}
    results = tuple(replace(slot, split=by_name.get((slot.kind, slot.name), ())) for slot in signature.results)
    requirements = (*signature.requirements, *_divisibility(arguments, mesh))
    signature = replace(signature, arguments=arguments, results=results, requirements=requirements, mesh=mesh)
    return replace(program, signature=signature)


def _divisibility(slots: Sequence[Slot], mesh: MeshAxes) -> list[Requirement]:
    requirements = []
    for slot in slots:
        check_divides(mesh, slot.split, slot.name, slot.type.shape)
        for dimension, (size, axes) in enumerate(zip(slot.type.shape, slot.split, strict=False)):
            count = piece_count(mesh, axes)
            reason = f"dimension {dimension} of '{slot.name}' must divide among {count} devices"
            requirements.append(Requirement(sizes.normalize(sizes.floor_div(size, count) * count), "==", size, reason))
    return [requirement for requirement in requirements if not requirement.holds()]


def with_constants(function: Function, names: Collection[str]) -> Function:
    """Turns the named weights into constants, each with a constraint if it is sharded."""
    signature = function.signature
    kept = [at for at, slot in enumerate(signature.arguments) if slot.kind != "weight" or slot.name not in names]

    def constant(slot: Slot) -> Value:
        x = ops.constant(to_array(function.tensors[slot.name]).copy())
        return ops.custom_call(CONSTRAINT, [x], [x.type], split=slot.split)[0] if slot.split else x

    with building() as builder:
        values = [builder.argument(s.type) if at in kept else constant(s) for at, s in enumerate(signature.arguments)]
        builder.graph.requirements = list(function.graph.requirements)
        builder.graph.size_arguments = {kept.index(at): size for at, size in function.graph.size_arguments.items()}
        graph = simplify(builder.finish(inline(function.graph, values)))
    arguments = tuple(signature.arguments[at] for at in kept)
    tensors = {slot.name: function.tensors[slot.name] for slot in arguments if slot.kind in ("weight", "state")}
    return Function(graph, replace(signature, arguments=arguments), tensors)
