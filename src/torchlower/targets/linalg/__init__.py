"""Linalg on tensors, in upstream dialects only."""

from collections.abc import Mapping

from torchlower.ir import Graph
from torchlower.options import CompileOptions
from torchlower.passes.pipeline import Pipeline
from torchlower.targets.linalg.legalization import pipeline
from torchlower.targets.linalg.module import write
from torchlower.targets.target import Target
from torchlower.targets.text import Text


class Linalg(Target):
    name = "linalg-on-tensors"
    aliases = ("linalg",)
    text_options = ("plain", "outline", "named_parameters")
    names_weights = True

    def pipeline(self, options: CompileOptions) -> Pipeline:
        return pipeline(options)

    def write(self, functions: Mapping[str, Graph], options: CompileOptions) -> Text:
        return write(functions, options)
