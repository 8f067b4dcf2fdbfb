"""What is to be built: the functions that users call, and the programs behind them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from torchlower.driver.frontend import Function
from torchlower.signature import Signature, Slot


@dataclass(frozen=True)
class Model:
    functions: Mapping[str, Signature]  # with no state among their slots
    programs: Sequence[Function]
    state: Mapping[str, torch.Tensor] = field(default_factory=dict)  # by slot name
    generator: Mapping[str, int] = field(default_factory=dict)  # the constants of `c/generator.c`, if it is one

    @property
    def optional(self) -> frozenset[str]:
        """The names of last inputs that may be left out."""
        return frozenset({"attention_mask"} if self.generator else ())


def of_kind(slots: Iterable[Slot], *kinds: str) -> list[Slot]:
    return [slot for slot in slots if slot.kind in kinds]
