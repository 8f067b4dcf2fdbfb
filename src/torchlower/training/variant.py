"""The step, compiled for one kind of batch, one layout of the model and the optimizer, and what it read in Python."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchlower.frontends.pytorch.capture.training.snapshot import Snapshot
from torchlower.frontends.pytorch.capture.training.trace import TracedStep
from torchlower.runtime.compiled import CompiledFunction


class Variant:
    def __init__(self, key: Any, traced: TracedStep, function: CompiledFunction, snapshot: Snapshot) -> None:
        self.key, self.function, self.snapshot, self.layout = key, function, snapshot, snapshot.layout
        self.guards, self._branches, self._effects = traced.guards, traced.branches, traced.effects
        # Hyperparameters, plain attributes and what the loss closes over. The guards find those that are replaced.
        self._others = {name: x for name, x in traced.program.tensors.items() if name not in snapshot.tensors}
        self._patterns = {name: pattern for name, x in self._others.items() if (pattern := self.guards.known(x))}
        self._bound = self.guards.bound

    def fits(
        self, key: Any, snapshot: Snapshot, numbers: Mapping[str, float], anchors: list[Any], objects: list[Any]
    ) -> bool:
        return (
            self.key == key
            and (self.snapshot is snapshot or self.layout == snapshot.layout)
            and all(branch.holds(numbers) for branch in self._branches)
            and self.guards.hold(anchors, objects)
        )

    def difference(self, key: Any, snapshot: Snapshot) -> str:
        """What keeps it from fitting."""
        if self.key != key:
            return "the batch's shapes, a Python value in it or an option of the optimizer"
        if self.layout != snapshot.layout:
            return "the model's tensors or the optimizer's state"
        return f"'{self.guards.changed}'" if self.guards.changed else "a hyperparameter whose value Python reads"

    def move_to(self, snapshot: Snapshot) -> None:
        self.function, self.snapshot = self.function.with_tensors({**self._others, **snapshot.tensors}), snapshot

    def run(self, snapshot: Snapshot, leaves: Sequence[torch.Tensor], anchors: list[Any]) -> Any:
        """Comes after `fits`."""
        if self._bound is not self.guards.bound:
            self._bound = bound = self.guards.bound
            found = {name: bound[pattern] for name, pattern in self._patterns.items() if pattern in bound}
            if any(tensor is not self._others[name] for name, tensor in found.items()):
                self._others |= found
                self.move_to(snapshot)
        result = self.function.signature.outputs.build(iter(self.function.run(leaves)))
        if self._effects:
            result, computed = result if self._effects.computed else (result, [])
            self._effects.apply(anchors, computed)
        if snapshot.unborn:
            snapshot.deliver_states({slot.name for slot in self.function.signature.results if slot.kind == "state"})
        return result
