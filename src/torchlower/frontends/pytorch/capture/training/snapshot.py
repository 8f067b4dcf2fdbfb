"""The tensors that a model and its optimizer hold at one moment, and a quick test of whether they still do."""

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torchlower.frontends.pytorch.capture.training.optimizers import first_states
from torchlower.frontends.pytorch.capture.training.python.views import VALUES

_traits = operator.attrgetter("shape", "dtype", "is_cpu", "requires_grad")
hooks_of = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")

Accumulate = Callable[[Iterable[torch.Tensor]], dict[torch.Tensor, torch.Tensor]]


class Snapshot:
    """Two snapshots with equal `layout`s can run the same program, each on its own `tensors`.

    `anchors` lists those tensors and the containers that hold them, each at a position that the layout decides.
    """

    def __init__(
        self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, accumulate: Accumulate | None = None
    ) -> None:
        """`accumulate` gives the tensors in which gradients outlive a program, by parameter."""
        self._optimizer = optimizer
        self.modules = {f"{path}." if path else "": module for path, module in model.named_modules()}
        self.tensors: dict[str, torch.Tensor] = {}
        self.layout: list[Any] = [[module, *module._modules.items()] for module in self.modules.values()]
        self._names: dict[int, str] = {}
        self._tables = [table for m in self.modules.values() for table in (m._parameters, m._buffers, m._modules)]
        for prefix, module in self.modules.items():
            for key, value in (*module._parameters.items(), *module._buffers.items()):
                self._note(prefix + key, value)
        with torch.inference_mode(False):
            self.unborn = first_states(optimizer)  # given to the optimizer once a step has written them
        self.states = {**optimizer.state, **self.unborn}
        containers = [optimizer.state, optimizer.param_groups]
        for index, group in enumerate(optimizer.param_groups):
            containers += [group, group["params"]]
            for position, parameter in enumerate(group["params"]):
                self._note(f"optimizer.param_groups.{index}.params.{position}", parameter)
                containers += self._note_state(self.name_of(parameter), parameter)
        for key in (key for key in self.states if id(key) not in self._names):
            containers += self._note_state(str(id(key) if isinstance(key, torch.Tensor) else key), key)
        self.gradients = accumulate(self.tensors.values()) if accumulate else {}
        for parameter, gradient in self.gradients.items():
            self._note(f"{self.name_of(parameter)}.grad", gradient)
        self.anchors = [*self.tensors.values(), *self._tables, *containers]
        self._trained = [tensor for tensor in self.tensors.values() if tensor.requires_grad]
        self._states = [state for state in optimizer.state.values() if isinstance(state, dict)]
        self._contents, self._traits = self._read_contents(), list(map(_traits, self.tensors.values()))
        self.layout += [self._traits, [id(hooks) for x in self._trained for hooks in hooks_of(x)]]

    def _note_state(self, name: str, key: Any) -> list[Any]:
        state = self.states.get(key)
        if not isinstance(state, dict):
            self._note(f"optimizer.state.{name}", state)
            return []
        for part, value in sorted(state.items(), key=lambda item: str(item[0])):
            self._note(f"optimizer.state.{name}.{part}", value)
        return [state]

    def _note(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors[self._names.setdefault(id(value), name)] = value
            self.layout.append((name, self.name_of(value)))
        else:
            self.layout.append((name, type(value), value if isinstance(value, VALUES) else id(value)))

    def name_of(self, tensor: torch.Tensor) -> str:
        return self._names[id(tensor)]

    def with_attributes(self) -> dict[str, torch.Tensor]:
        """`tensors`, and those that the modules keep as plain attributes."""
        members = {prefix + key: x for prefix, module in self.modules.items() for key, x in vars(module).items()}
        others = {id(x): name for name, x in reversed(members.items()) if isinstance(x, torch.Tensor)}
        return self.tensors | {name: members[name] for key, name in reversed(others.items()) if key not in self._names}

    def deliver_states(self, written: set[str]) -> None:
        """As in eager, only a parameter that has had a gradient gets state."""
        for parameter, state in self.unborn.items():
            if any(self.name_of(x) in written for x in state.values() if isinstance(x, torch.Tensor)):
                self._optimizer.state[parameter].update(state)

    def _read_contents(self) -> list[Any]:
        optimizer, flatten = self._optimizer, itertools.chain.from_iterable
        parts: list[Iterable[Any]] = [
            (optimizer.state, optimizer.param_groups, *optimizer.state.values()),
            flatten(map(operator.methodcaller("values"), [*self._tables, *self._states])),
            flatten(map(hooks_of, self._trained)),
            *([group, group["params"], *group["params"]] for group in optimizer.param_groups),
        ]
        return list(flatten(parts))

    def is_current(self) -> bool:
        """Runs on every step, so no loop here is in Python."""
        contents = self._read_contents()
        same = len(contents) == len(self._contents) and all(map(operator.is_, contents, self._contents))
        return same and list(map(_traits, self.tensors.values())) == self._traits
