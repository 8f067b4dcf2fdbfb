"""Builds a plain graph call by call, for a program that arrives as a list of operators and not as Python."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, is_concrete_int, statically_known_true

from torchlower.errors import Location
from torchlower.frontends.pytorch.capture.graphs import aten, constant_node


def example(value: Any) -> Any:
    """The example of a node, or of each in a nest of nodes and constants."""
    return fx.map_arg(value, lambda node: node.meta["val"])


def is_surely_contiguous(tensor: torch.Tensor) -> bool:
    """Asks without adding a guard."""
    expected = 1
    for size, stride in reversed(list(zip(tensor.shape, tensor.stride(), strict=True))):
        if not (statically_known_true(size == 1) or statically_known_true(stride == expected)):
            return False
        expected = expected * size
    return True


class UnmetConditionError(Exception):
    """A condition on sizes is false for their examples. PyTorch makes no guard for one that needs a size of 1."""

    def __init__(self, condition: Any) -> None:
        self.condition = condition.node.expr if isinstance(condition, torch.SymBool) else sympy.false
        super().__init__("the sizes do not agree")


def _check(condition: Any) -> None:
    if (condition.node.hint if isinstance(condition, torch.SymBool) else condition) is False:
        raise UnmetConditionError(condition)
    torch._check(condition)


def _contiguous_view(tensor: torch.Tensor, shape: Sequence[Any]) -> torch.Tensor:
    """PyTorch's own `view` guards on how the dimensions split, which holds for the example sizes and few others."""
    is_open = [isinstance(size, int) and size == -1 for size in shape]
    others = math.prod(size for size, unknown in zip(shape, is_open, strict=True) if not unknown)
    if any(is_open):
        _check(tensor.numel() % others == 0)
    else:
        _check(tensor.numel() == others)
    shape = [tensor.numel() // others if unknown else size for size, unknown in zip(shape, is_open, strict=True)]
    return tensor.as_strided(shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


_EXAMPLE_MAKERS = dict.fromkeys((aten.view.default, aten._unsafe_view.default), _contiguous_view)


class Examples:
    """Gives each new node its example. Dynamic sizes have example values, so PyTorch decides by those and guards."""

    def __init__(self) -> None:
        self._shape_env = ShapeEnv(duck_shape=False)
        self._mode = FakeTensorMode(shape_env=self._shape_env, allow_non_fake_inputs=True)
        self.symbols: dict[sympy.Symbol, str] = {}

    @property
    def guards(self) -> list[sympy.Basic]:
        return [guard.expr for guard in self._shape_env.guards]

    def count_guards(self) -> int:
        return len(self._shape_env.guards)

    def size(self, name: str, value: int, lower: int = 0, upper: int | None = None) -> torch.SymInt:
        source = ConstantSource(f"size{len(self.symbols)}")
        symbol = self._shape_env.create_symbol(value, source, DimDynamic.DYNAMIC)
        self.symbols[symbol] = name
        size = self._shape_env.create_symintnode(symbol, hint=value, source=source)
        torch._check(size >= lower)
        torch._check(upper is None or size <= upper)
        return size

    def tensor(self, shape: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        with self._mode:
            return torch.empty(shape, dtype=dtype, device="cpu")

    def constant(self, graph: fx.Graph, tensor: torch.Tensor) -> fx.Node:
        node = constant_node(graph, tensor)
        node.meta["val"] = self.tensor(tensor.shape, tensor.dtype)
        return node

    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._mode, enable_python_dispatcher(), torch.no_grad():
            return function(*args, **kwargs)

    def call(
        self, graph: fx.Graph, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], location: Location
    ) -> Any:
        """The call's node, or its value if that is a number which is known now. Only contiguous tensors are viewed."""
        named = {name: _plain(example(value)) for name, value in kwargs.items()}
        value = self.run(_EXAMPLE_MAKERS.get(target, target), *map(_plain, example(tuple(args))), **named)
        if isinstance(value, bool | int | float):
            return value
        if isinstance(value, torch.SymInt) and is_concrete_int(value):
            return int(value)
        node = graph.create_node("call_function", target, tuple(args), dict(kwargs))
        node.meta.update(val=value, location=location)
        return node

    def require(self, condition: Any) -> bool:
        """Assumes the condition from now on. Returns whether it depends on data, and so has no guard."""
        _check(condition if isinstance(condition, bool | torch.SymBool) else condition != 0)
        return not isinstance(condition, int) and not condition.node.has_hint()


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, list) else value
