"""Registers a user's operators and modules."""

from collections.abc import Callable
from typing import Any, TypeVar

import sympy
import torch
from torch.utils import _pytree as pytree

from torchlower.errors import ArgumentError, UnsupportedError
from torchlower.frontends.pytorch.capture.locations import COMPOSITE_NAMES
from torchlower.frontends.pytorch.capture.mutating import is_users_writer
from torchlower.frontends.pytorch.capture.operators import parameters, resolve
from torchlower.frontends.pytorch.rules import registry
from torchlower.ir import TensorType, Value, ops
from torchlower.ir.builder import current
from torchlower.tensors import ir_dtype

_F = TypeVar("_F", bound=Callable[..., Any])
_M = TypeVar("_M", bound=type[torch.nn.Module])


def _overloads(operator: Any) -> list[Any]:
    """PyTorch's own in-place operators never reach a rule: they are replaced by their functional forms."""
    found = [each for each in resolve([operator]) if is_users_writer(each) or not each._schema.is_mutable]
    if not found:
        raise ArgumentError(f"{operator} works in place; register the operator that returns a new tensor")
    return found


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"a name must be a non-empty string, but is {name!r}")
    return name


def decomposition(operator: Any) -> Callable[[_F], _F]:
    """Registers a function that does with other PyTorch operators what `operator` does, its writes included."""
    overloads = _overloads(operator)

    def register(function: _F) -> _F:
        for overload in overloads:
            registry.DECOMPOSITIONS[overload] = function
            registry.RULES.pop(overload, None)
        return function

    return register


def _set_rule(overload: Any, function: Callable[..., Any]) -> None:
    registry.RULES[overload] = registry.Rule(function, False, None)
    registry.DECOMPOSITIONS.pop(overload, None)  # or a target that has no use for rules would go back to it


def rule(operator: Any) -> Callable[[_F], _F]:
    """Registers a function on `Value`s. If the operator writes arguments, their new values follow its own results."""
    overloads = _overloads(operator)

    def register(function: _F) -> _F:
        def listed(*args: Any, **kwargs: Any) -> Any:
            results = function(*args, **kwargs)
            return [results] if isinstance(results, Value) else results

        for overload in overloads:
            _set_rule(overload, listed if is_users_writer(overload) else function)
        return function

    return register


def custom_call(operator: Any, name: str | None = None) -> None:
    """Emits the operator as a call of `name`, for the user's back end to supply. `name` defaults to "library.op"."""
    for overload in _overloads(operator):
        target = _checked_name(str(overload).removesuffix(".default") if name is None else name)
        _set_rule(overload, _custom_call_rule(overload, target))


def _custom_call_rule(overload: Any, name: str) -> Callable[..., Any]:
    positional = [parameter for parameter, by_name, _ in parameters(overload) if not by_name]

    def emit(*args: Any, **kwargs: Any) -> Any:
        operands, attributes = [], {}
        for parameter, argument in (*zip(positional, args, strict=True), *kwargs.items()):
            leaves = pytree.tree_leaves(argument)
            if any(isinstance(leaf, Value | sympy.Expr) for leaf in leaves):
                operands += [ops.as_value(leaf) for leaf in leaves if leaf is not None]
            else:
                attributes[parameter] = argument
        call = registry.current_call()
        examples, nesting = pytree.tree_flatten(call.node.meta.get("val"))
        if not examples or not all(isinstance(example, torch.Tensor) for example in examples):
            raise UnsupportedError("a custom call must give tensors, and nothing else")
        results = [TensorType(map(call.size, example.shape), ir_dtype(example.dtype)) for example in examples]
        made = current().emit(
            "custom_call", operands, {"name": name, "attributes": attributes, "types": tuple(results)}
        )
        return pytree.tree_unflatten(made, nesting)

    return emit


def composite(name: str) -> Callable[[_M], _M]:
    """Marks a module class, so that each call of an instance is one operation called `name` in the output."""
    if "." not in _checked_name(name).strip("."):
        raise ArgumentError(f"a composite's name needs a prefix, as in 'mylib.attention', but is {name!r}")

    def register(module_class: _M) -> _M:
        if not (isinstance(module_class, type) and issubclass(module_class, torch.nn.Module)):
            raise ArgumentError(f"only a subclass of torch.nn.Module can be a composite, not {module_class!r}")
        COMPOSITE_NAMES[f"{module_class.__module__}.{module_class.__qualname__}"] = name
        return module_class

    return register
