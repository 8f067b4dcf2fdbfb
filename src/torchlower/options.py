"""The choices that shape emitted text, and the names of the targets."""

from dataclasses import dataclass
from typing import TypeAlias

from torchlower.errors import LoweringError

TARGETS = ("raw", "torch", "linalg-on-tensors", "tosa", "stablehlo")

MeshAxes: TypeAlias = tuple[tuple[str, int], ...]  # the name and size of each axis of a mesh of devices
Split: TypeAlias = tuple[tuple[str, ...], ...]  # the mesh axes that shard each dimension; `()` if none is sharded


def canonical_target(target: object) -> str:
    """The name in `TARGETS` for any spelling of it, or for an `OutputType`."""
    name = str(getattr(target, "value", target)).lower().replace("_", "-")
    name = "linalg-on-tensors" if name == "linalg" else name
    if name not in TARGETS:
        raise LoweringError(f"unknown target {target!r}; the targets are {', '.join(TARGETS)}", "options")
    return name


@dataclass(frozen=True)
class TargetOptions:
    assertions: bool = True  # emit run-time checks of the program's assumptions on sizes
    narrow_f64: bool = False  # the user's consent to compute in f32 on a target that has no f64
    infinities: bool = True  # if not, each infinite constant becomes the nearest finite number
    shape_expressions: bool = False  # in the Torch dialect, say how each dynamic size follows from the arguments'
    overwritten: frozenset[int] = frozenset()  # in Linalg, the arguments that an engine may update where they lie
    full_precision: frozenset[str] = frozenset()  # in StableHLO, the primitives that a GPU may not compute in TF32


@dataclass(frozen=True)
class Partitioning:
    """How one function's arguments and results lie on a mesh. Results beyond those listed are whole everywhere."""

    mesh: MeshAxes
    arguments: tuple[Split, ...]
    results: tuple[Split, ...]
