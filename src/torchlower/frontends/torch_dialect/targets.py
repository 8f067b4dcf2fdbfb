"""The two targets that are written from the ATen graph."""

from collections.abc import Mapping
from typing import ClassVar

from torchlower.frontends.pytorch.capture.program import Program
from torchlower.frontends.torch_dialect.writing import write
from torchlower.options import CompileOptions
from torchlower.targets.target import Target
from torchlower.targets.text import Text


class Raw(Target):
    name = "raw"
    reads_aten = True
    text_options = ("plain", "outline")
    names_weights = True
    in_contract: ClassVar[bool] = False  # whether it holds only the operators that the dialect's back ends convert

    def write(self, functions: Mapping[str, Program], options: CompileOptions) -> Text:
        return write(functions, options, in_contract=self.in_contract)


class Torch(Raw):
    name = "torch"
    in_contract = True
