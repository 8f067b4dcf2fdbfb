"""Writes to tensors that export does not see, or that it would make for real while it traces."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

_GET_DATA, _SET_DATA = torch.Tensor.data.__get__, torch.Tensor.data.__set__
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "true_divide", "floordiv", "floor_divide", "subtract", "multiply")
_IN_PLACE = {spelling.format(name) for name in (*_ARITHMETIC, "divide") for spelling in ("{}_", "__i{}__")}


def is_real(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not is_fake(value)


class TensorWrites(TorchFunctionMode):
    """After `x.data = y`, `y` is used for `x`, and older views keep the older values.

    A tensor that is neither a parameter nor a buffer stays real in a trace, where arithmetic between it and a number is
    really done, and gives a constant. State must be spared that, so it is used through a fake alias.
    """

    def __init__(self, state: Collection[int]) -> None:
        """`state` has the `id` of each real tensor that is known to change from call to call."""
        super().__init__()
        self._state = state
        self.assigned: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # each tensor with its new data, by its `id`
        self.written: list[torch.Tensor] = []  # the real ones

    def current(self, tensor: Any) -> Any:
        return self.assigned[id(tensor)][1] if id(tensor) in self.assigned else tensor

    def _operand(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = self.current(tensor)
        return tensor.detach() if id(tensor) in self._state else tensor

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            if function == _SET_DATA:
                tensor, data = args[0], self.current(args[1]).detach()
                self.assigned[id(tensor)] = tensor, data.requires_grad_() if tensor.requires_grad else data
                return None
            if function == _GET_DATA:
                return self.current(args[0]).detach()
            if getattr(function, "__name__", None) in _IN_PLACE and is_real(self.current(args[0])):
                self.written.append(args[0])
                function(args[0].detach(), *map(self.current, args[1:]), **(kwargs or {}))
                return args[0]
        if self.assigned or self._state:
            args, kwargs = pytree.tree_map_only(torch.Tensor, self._operand, (args, kwargs))
        return function(*args, **(kwargs or {}))
