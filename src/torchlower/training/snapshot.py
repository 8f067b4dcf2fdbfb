"""What a model and its optimizer hold at one moment, and a quick test of whether they still do."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch

from torchlower.frontends.pytorch.capture.attributes import tables
from torchlower.frontends.pytorch.capture.training.optimizers import first_states

_SETTINGS = (bool, int, float, str, type(None))
_traits = operator.attrgetter("shape", "dtype", "is_cpu", "requires_grad")


class Snapshot:
    """Two snapshots with equal `layout`s can run the same program, each on its own `tensors`."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.tensors: dict[str, torch.Tensor] = {}
        self.layout: list[Any] = []
        self._names: dict[int, str] = {}
        self._tables = [module._modules for module in model.modules()]
        self.layout += model.modules()
        self._attributes: tuple[list[Any], list[str]] = [], []
        for prefix, table in tables(model):
            for key, value in table.items():
                if isinstance(value, (torch.Tensor, *_SETTINGS)):
                    self._note(prefix + key, value)
                    self._attributes[0].append(table)
                    self._attributes[1].append(key)
        with torch.inference_mode(False):
            self.unborn = first_states(optimizer)  # given to the optimizer once a step has written them
        self.states = {**optimizer.state, **self.unborn}
        for index, group in enumerate(optimizer.param_groups):
            for position, parameter in enumerate(group["params"]):
                self._note(f"optimizer.param_groups.{index}.params.{position}", parameter)
                for key, value in sorted(self.states.get(parameter, {}).items(), key=lambda item: str(item[0])):
                    self._note(f"optimizer.state.{self.name_of(parameter)}.{key}", value)
        self._contents, self._traits = self._read_contents(), list(map(_traits, self.tensors.values()))
        self.layout += self._traits

    def _note(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors[self._names.setdefault(id(value), name)] = value
            self.layout.append((name, self.name_of(value)))
        else:
            self.layout.append((name, type(value), value if isinstance(value, _SETTINGS) else id(value)))

    def name_of(self, tensor: torch.Tensor) -> str:
        return self._names[id(tensor)]

    def _read_contents(self) -> list[Any]:
        optimizer, flatten = self._optimizer, itertools.chain.from_iterable
        parts: list[Iterable[Any]] = [
            map(dict.get, *self._attributes),
            flatten(map(dict.values, [*self._tables, *optimizer.state.values()])),
            *([*group["params"], None] for group in optimizer.param_groups),
        ]
        return list(flatten(parts))

    def is_current(self) -> bool:
        """Runs on every step, so no loop here is in Python."""
        contents = self._read_contents()
        same = len(contents) == len(self._contents) and all(map(operator.is_, contents, self._contents))
        return same and list(map(_traits, self.tensors.values())) == self._traits
