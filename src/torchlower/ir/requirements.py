"""Conditions on sizes that lowering could not prove, and that are therefore checked at run time."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from torchlower.ir import sizes
from torchlower.ir.sizes import Size, SizeSymbol

Relation: TypeAlias = Literal["==", "!=", "<="]
COMPARISON_OF: dict[str, str] = {"==": "eq", "!=": "ne", "<=": "le"}


@dataclass(frozen=True)
class Requirement:
    left: Size
    relation: Relation
    right: Size
    reason: str = field(default="", compare=False)

    def holds(self) -> bool | None:
        if self.relation == "<=":
            return sizes.at_most(self.left, self.right)
        same = sizes.equal(self.left, self.right)
        return None if same is None else same == (self.relation == "==")

    def substitute(self, values: Mapping[SizeSymbol, Size]) -> "Requirement":
        return replace(self, left=sizes.substitute(self.left, values), right=sizes.substitute(self.right, values))

    @property
    def symbols(self) -> set[SizeSymbol]:
        return sizes.symbols_in(self.left, self.right)

    def __str__(self) -> str:
        condition = f"{self.left} {self.relation} {self.right}"
        return f"{self.reason} (requires {condition})" if self.reason else f"requires {condition}"
