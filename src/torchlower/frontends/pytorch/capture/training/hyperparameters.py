"""Lets an optimizer's own code run with tensors where it expects numbers, so that a schedule needs no new trace."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# Users write these as `0`. Any other integer may be a count or an axis, and stays a constant.
_REAL_VALUED = {"lr", "momentum", "dampening", "weight_decay", "lr_decay", "eps", "betas", "alpha"}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_SCALED: dict[str, tuple[str, Callable[..., torch.Tensor]]] = {
    "add": ("alpha", lambda scale, x, y: x + scale * y),
    "sub": ("alpha", lambda scale, x, y: x - scale * y),
    "addcmul": ("value", lambda scale, x, a, b: x + scale * a * b),
    "addcdiv": ("value", lambda scale, x, a, b: x + scale * a / b),
    "lerp": ("weight", lambda scale, x, y: x + scale * (y - x)),
}


def map_options(index: int, group: Mapping[str, Any], replace: Callable[[str, Any], Any]) -> dict[str, Any]:
    """A parameter group's options, with `replace(name, number)` for each that a scheduler could change."""

    def mapped(key: str, name: str, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return type(value)(mapped(key, f"{name}.{at}", item) for at, item in enumerate(value))
        is_real = isinstance(value, float) or (type(value) is int and key in _REAL_VALUED)
        return replace(name, value) if is_real or (isinstance(value, torch.Tensor) and value.numel() == 1) else value

    prefix = f"optimizer.param_groups.{index}."
    return {key: mapped(key, prefix + key, value) for key, value in group.items() if key not in _NOT_OPTIONS}


_NOT_OPTIONS = ("params", "param_names")


@dataclass(frozen=True)
class Guard:
    """A branch that the optimizer took on a hyperparameter, such as `weight_decay != 0`."""

    name: str
    compare: Callable[[float, float], bool]
    other: float
    outcome: bool

    def holds(self, numbers: Mapping[str, float]) -> bool:
        return self.compare(numbers[self.name], self.other) == self.outcome


class NumbersAsTensors(TorchFunctionMode):
    def __init__(self, fakes: Mapping[str, torch.Tensor], numbers: Mapping[str, float], dtype: torch.dtype) -> None:
        super().__init__()
        self.guards: set[Guard] = set()
        self._names = {id(tensor): name for name, tensor in fakes.items()}
        self._numbers, self._dtype = numbers, dtype

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, spelling = kwargs or {}, getattr(function, "__name__", "")
        action = spelling.strip("_")
        if name := self._names.get(id(args[0])) if args else None:
            if action == "bool":
                return self._branch(name, operator.ne, 0)
            if action in _COMPARISONS and isinstance(args[1], int | float):
                return self._branch(name, _COMPARISONS[action], args[1])
            if action == "to":  # Adam rounds a tensor's beta to the parameter's type, but never a number's
                return args[0]
        if action == "item":
            return args[0].reshape(()).to(self._dtype)
        if action in _SCALED and not spelling.startswith("_"):
            keyword, formula = _SCALED[action]
            scale, operands = (
                (args[2], args[:2]) if action == "lerp" and len(args) == 3 else (kwargs.get(keyword), args)
            )
            if isinstance(scale, torch.Tensor) and not scale.ndim and kwargs.keys() <= {keyword}:
                result = _scaled(formula, scale, *operands)
                return args[0].copy_(result) if spelling.endswith("_") else result
        return function(*args, **kwargs)

    def _branch(self, name: str, compare: Callable[[float, float], bool], other: float) -> bool:
        outcome = compare(self._numbers[name], other)
        self.guards.add(Guard(name, compare, other, outcome))
        return outcome


def _scaled(formula: Callable[..., torch.Tensor], scale: torch.Tensor, *operands: Any) -> torch.Tensor:
    """Like PyTorch's kernels, this computes 16-bit types in f32 and rounds once."""
    dtype = torch.result_type(*operands[:2])
    wide = torch.promote_types(dtype, torch.float32)
    return formula(*(x.to(wide) if isinstance(x, torch.Tensor) else x for x in (scale, *operands))).to(dtype)
