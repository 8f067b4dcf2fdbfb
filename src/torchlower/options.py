"""The one object that says how a program is to be lowered or compiled."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

IR = "ir"  # in place of a target's name, for an engine that takes the IR and no text
# The options that a target must declare that it obeys, as the user writes them.
TEXT_OPTIONS = {
    "plain": "plain=True",
    "outline": "outline=True",
    "quantized_types": "quantized_types=True",
    "named_parameters": 'weights="parameters"',
}

Decompositions: TypeAlias = Mapping[Any, Callable[..., Any]]
MeshAxes: TypeAlias = tuple[tuple[str, int], ...]  # the name and size of each axis of a mesh of devices
Split: TypeAlias = tuple[tuple[str, ...], ...]  # the mesh axes that shard each dimension; `()` if none is sharded


@dataclass(frozen=True)
class Partitioning:
    """How one function's arguments and results lie on a mesh. Results beyond those listed are whole everywhere."""

    mesh: MeshAxes
    arguments: tuple[Split, ...]
    results: tuple[Split, ...]


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    """Every route fills one in, and every stage reads it. It can be applied again to a part of the program."""

    # What is made.
    target: str = IR
    engine: str | None = None  # if the program is to be compiled, and not only lowered
    engine_options: Mapping[str, Any] | None = None
    fallback: str | None = None  # an engine or "eager", for the operators that `engine` does not take
    tuned: bool = False  # whether the engine's passes run; if not, it gets the very text of `lower`

    # How the text is written.
    plain: bool = False  # textbook MLIR, with no engine's workarounds
    outline: bool = False  # repeated layers are one function
    quantized_types: bool = False  # quantized tensors have `!quant.uniform` types
    named_parameters: bool = False  # external weights are IREE's named parameters, and not arguments

    # What is decomposed.
    keep: frozenset[Any] = frozenset()
    decompositions: Decompositions | None = None
    table: Decompositions | None = None  # the entries of the default table to apply, unless that is left to us

    # What the program means.
    check_indices: bool = False  # fail on an index out of range, and on an integer division by zero
    assertions: bool = True  # write the program's run-time checks into the text
    narrow_f64: bool = False  # the user's consent to compute in f32 on a target that has no f64
    infinities: bool = True  # if not, each infinite constant becomes the nearest finite number
    winograd: bool = True
    quantize: str | None = None  # round constant weights to "int8" or "int4"; an engine may round activations too
    restores_state: bool = True  # whether a call that fails must leave state as it was
    shape_expressions: bool = False  # in the Torch dialect, say how each dynamic size follows from the arguments'
    constants: frozenset[str] = frozenset()  # weights that were captured as arguments only in order to be placed

    # What the driver finds out, for the target.
    donated: frozenset[int] = frozenset()  # the arguments that the engine may update where they lie
    full_precision: frozenset[str] = frozenset()  # the primitives that a GPU may not compute in TF32
    partitionings: Mapping[str, Partitioning] = field(default_factory=dict)  # by function, for those on a mesh
