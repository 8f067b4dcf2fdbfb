"""Reads `dynamic_shapes`, in the form that `torch.export` takes, against each batch."""

import collections
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import Dim

from torchlower import trees
from torchlower.errors import ArgumentError
from torchlower.frontends.pytorch.capture.training.batch import Axis, Batch, Dimension
from torchlower.ir.sizes import UNBOUNDED

_Marked = list[tuple[Any, dict[int, Axis]]]  # each leaf, with its dynamic axes


class DynamicShapes:
    def __init__(self, declared: Any, parameters: Sequence[inspect.Parameter]) -> None:
        """`parameters` are those of the loss function, without the model."""
        if not isinstance(declared, dict | tuple | list):
            raise ArgumentError(
                "dynamic_shapes must be a tuple with an item for each argument of the step, or a dict by their names, "
                f"but is a {type(declared).__name__}"
            )
        self._declared, self._parameters = declared, parameters

    def mark(self, batch: Batch) -> Batch:
        """The batch with its dynamic axes. An integer that is declared dynamic becomes a leaf."""
        declared, leaves = self._by_argument(batch), iter(batch.leaves)
        marked: _Marked = []
        inputs = {name: _mark(name, tree, declared.get(name), leaves, marked) for name, tree in batch.inputs.items()}
        batch = replace(batch, inputs=inputs, leaves=[leaf for leaf, _ in marked], axes=[axes for _, axes in marked])
        _check_sizes(batch)
        return batch

    def _by_argument(self, batch: Batch) -> dict[str, Any]:
        variadic = {p.kind: p.name for p in self._parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        named = [p.name for p in self._parameters if p.name not in variadic.values()]
        rest = [name for name in batch.positional if name not in named]
        if isinstance(self._declared, dict):
            declared = dict(self._declared)
        else:
            has_more: dict[Any, bool] = {
                inspect.Parameter.VAR_POSITIONAL: bool(rest),
                inspect.Parameter.VAR_KEYWORD: bool(batch.inputs.keys() - named - set(rest)),
            }
            given = [p.name for p in self._parameters if has_more.get(p.kind, p.name in batch.inputs)]
            if len(given) != len(self._declared):
                raise ArgumentError(
                    f"dynamic_shapes has {len(self._declared)} items, but needs one for each of ({', '.join(given)})"
                )
            declared = dict(zip(given, self._declared, strict=True))
        if (name := variadic.get(inspect.Parameter.VAR_POSITIONAL)) and (items := declared.pop(name, None)):
            declared |= dict(zip(rest, _items(name, range(len(rest)), items), strict=True))
        if (name := variadic.get(inspect.Parameter.VAR_KEYWORD)) and name not in batch.inputs:
            declared |= declared.pop(name, None) or {}
        if unknown := declared.keys() - batch.inputs.keys() - set(named):
            raise ArgumentError(
                f"dynamic_shapes names {unknown.pop()!r}, but the step's arguments are ({', '.join(batch.inputs)})"
            )
        return declared


def _mark(name: str, tree: trees.Tree, declared: Any, leaves: Iterator[Any], marked: _Marked) -> trees.Tree:
    if tree.kind == "leaf":
        tensor = next(leaves)
        marked.append((tensor, _axes(name, tensor, declared)))
        return tree
    if tree.kind == "constant":
        if declared is None or tree.value is None:
            return tree
        if type(tree.value) is not int:
            raise ArgumentError(f"argument '{name}' is a {type(tree.value).__name__}, and so cannot be dynamic")
        if (axis := _axis(name, name, tree.value, declared)) is None:
            return tree
        marked.append((tree.value, {0: axis}))
        return trees.LEAF
    keys = tree.keys()
    if declared is not None and tree.kind == "object" and issubclass(tree.value, collections.UserDict):
        declared = {"data": declared}  # as in a tokenizer's BatchEncoding
    parts = zip(keys, tree.children, _items(name, keys, declared), strict=True)
    return replace(tree, children=tuple(_mark(f"{name}[{k!r}]", child, d, leaves, marked) for k, child, d in parts))


def _items(name: str, keys: Sequence[Any], declared: Any) -> Sequence[Any]:
    if declared is None:
        return [None] * len(keys)
    if isinstance(declared, tuple | list) and len(declared) == len(keys):
        return declared
    by_key = declared if isinstance(declared, Mapping) else getattr(declared, "__dict__", None)
    if by_key is None or not by_key.keys() <= set(keys):
        raise ArgumentError(f"argument '{name}' has the items {list(keys)}, but dynamic_shapes gives it {declared!r}")
    return [by_key.get(key) for key in keys]


def _axes(name: str, tensor: torch.Tensor, declared: Any) -> dict[int, Axis]:
    rank = tensor.ndim
    if isinstance(declared, tuple | list) and len(declared) == rank:
        declared = dict(enumerate(declared))
    if declared is None:
        return {}
    if not isinstance(declared, dict) or not all(type(at) is int and -rank <= at < rank for at in declared):
        raise ArgumentError(f"argument '{name}' has {rank} dimensions, but dynamic_shapes gives it {declared!r}")
    axes = {
        at % rank: _axis(f"{name}.shape[{at % rank}]", _place(name, at % rank), tensor.shape[at], each)
        for at, each in declared.items()
    }
    return {at: axis for at, axis in axes.items() if axis is not None}


def _place(name: str, at: int) -> str:
    return f"dimension {at} of argument '{name}'"


def _axis(name: str, place: str, size: int, declared: Any) -> Axis | None:
    if isinstance(declared, Dim):
        root = getattr(declared, "root", declared)
        offset, at_one = (0, 1) if root is declared else map(vars(declared)["fn"], (0, 1))
        return Axis(place, _dimension(root.__name__, root, False), at_one - offset, offset)
    if isinstance(declared, type(Dim.AUTO)):
        is_static, is_auto = (declared.type == hint.type for hint in (Dim.STATIC, Dim.AUTO))
        return None if is_static else Axis(place, _dimension(name, declared, is_auto))
    if declared is not None and type(declared) is not int:
        raise ArgumentError(f"dynamic_shapes must give {place} a Dim, an integer or None, but gives {declared!r}")
    if declared not in (None, size):
        raise ArgumentError(f"{place} must be {declared}, but is {size}")
    return None


def _dimension(name: str, declared: Any, may_be_fixed: bool) -> Dimension:
    upper = min(declared.max, UNBOUNDED) if isinstance(declared.max, int) else UNBOUNDED
    return Dimension(name, declared.min or 0, upper, may_be_fixed)


def _check_sizes(batch: Batch) -> None:
    found: dict[str, tuple[Axis, int]] = {}
    for axis, size in batch.dynamic_axes():
        dimension = axis.dimension
        first, value = found.setdefault(dimension.name, (axis, axis.solve(size)))
        if first.dimension != dimension:
            raise ArgumentError(f"dynamic_shapes has two dimensions named '{dimension.name}', with different ranges")
        if axis.scale * value + axis.offset != size:
            origin = "" if first is axis else f"; {dimension.name} is {value}, from {first.place}"
            raise ArgumentError(f"{axis.place} must be {axis}, but is {size}{origin}")
        if not dimension.lower <= value <= dimension.upper:
            is_open = dimension.upper == UNBOUNDED
            limit = f"at least {dimension.lower}" if is_open else f"from {dimension.lower} to {dimension.upper}"
            raise ArgumentError(f"{dimension.name} is {value}, from {axis.place}, but must be {limit}")
