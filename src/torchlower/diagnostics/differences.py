"""How far a value is from eager's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torchlower import trees
from torchlower.frontends.pytorch.capture.graphs import walk

_TOLERANCES = {8: 1e-7, 4: 1e-4, 2: 2e-2, 1: 0.25}  # by the bytes in the narrowest float that the program uses
_MASK = -1e4  # a minimum below this fills masked places, and says nothing of the scale of the rest


@dataclass(frozen=True)
class Difference:
    name: str
    error: float  # the largest, as a share of the tensor's scale; infinite for a wrong type or a wrong integer
    agrees: bool
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.name}: " + (f"agrees (error {self.error:.1e})" if self.agrees else self.detail)


def default_tolerance(graph: fx.Graph, narrow_f64: bool) -> float:
    values = [value for node in walk(graph) if isinstance(value := node.meta.get("val"), torch.Tensor)]
    widths = [v.dtype.to_real().itemsize for v in values if v.is_floating_point() or v.is_complex()]
    return _TOLERANCES[min(*widths, 4 if narrow_f64 else 8, 8)]


def named_leaves(value: Any, name: str) -> list[tuple[str, Any]]:
    """The tensors and numbers in a nest of containers."""
    tensors: list[Any] = []
    root, remaining = trees.flatten(value, tensors), iter(tensors)

    def leaves(tree: trees.Tree, name: str) -> Iterator[tuple[str, Any]]:
        if tree.kind == "leaf":
            yield name, next(remaining)
        elif isinstance(tree.value, int | float):
            yield name, tree.value
        for key, child in zip(tree.keys(), tree.children, strict=True):
            yield from leaves(child, f"{name}[{key!r}]")

    return list(leaves(root, name))


def _tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().resolve_conj()
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


def compare(name: str, actual: Any, expected: Any, tolerance: float) -> Difference:
    ours, theirs = _tensor(actual), _tensor(expected)
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        detail = f"is {ours.dtype}{list(ours.shape)}, and in eager {theirs.dtype}{list(theirs.shape)}"
        return Difference(name, float("inf"), False, detail)
    if not ours.numel():
        return Difference(name, 0.0, True)
    errors = _errors(ours, theirs)
    wrong, worst = int((errors > tolerance).sum()), int(errors.argmax())
    index = tuple(int(i) for i in torch.unravel_index(torch.tensor(worst), ours.shape)) if ours.ndim else ()
    example = f"at {list(index)}, {ours[index].item()!r} against eager's {theirs[index].item()!r}"
    return Difference(name, float(errors.max()), not wrong, f"{wrong} of {ours.numel()} elements differ; {example}")


def _errors(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    if not (theirs.is_floating_point() or theirs.is_complex()):
        return torch.where(ours == theirs, 0.0, torch.inf)
    wide = torch.complex128 if theirs.is_complex() else torch.float64
    ours, theirs = ours.to(wide), theirs.to(wide)
    finite = theirs[theirs.isfinite()]
    if not theirs.is_complex() and finite.numel() and finite.min() <= _MASK:
        finite = finite[finite > finite.min()]
    scale = (float(finite.abs().max()) if finite.numel() else 0.0) or 1.0
    errors = ((ours - theirs).abs() / theirs.abs().clamp(min=scale)).nan_to_num(torch.inf, torch.inf)
    return errors.masked_fill((ours == theirs) | (ours.isnan() & theirs.isnan()), 0.0)
