"""The StableHLO target. Its text holds only `stablehlo` and `func` operations, and `sdy` ones if it is sharded."""

from collections.abc import Mapping

from torchlower.ir import Graph
from torchlower.options import CompileOptions
from torchlower.passes.pipeline import Pipeline
from torchlower.targets.stablehlo.functions import write
from torchlower.targets.stablehlo.legalize import pipeline
from torchlower.targets.target import Target
from torchlower.targets.text import Text


class StableHLO(Target):
    name = "stablehlo"
    asserts_on_data = False
    shards = True
    in_jaxlib = True
    text_options = ("plain", "outline", "quantized_types", "named_parameters")
    names_weights = True

    def pipeline(self, options: CompileOptions) -> Pipeline:
        return pipeline(options)

    def write(self, functions: Mapping[str, Graph], options: CompileOptions) -> Text:
        return write(functions, options)
