"""XLA, which takes StableHLO, and runs on a CPU, a GPU or a mesh of either."""

import importlib
from collections.abc import Mapping
from typing import Any

from torchlower.engines.engine import Code, Engine, Executable, Job, Plan
from torchlower.engines.xla.tuning import pipeline
from torchlower.errors import needs_extra
from torchlower.ir import Graph
from torchlower.options import MeshAxes
from torchlower.passes.pipeline import Pipeline


class Xla(Engine):
    """`options` are XLA's compiler options by name, and override those that tuning chose."""

    name = "xla"
    targets = ("stablehlo",)
    external_weights = True
    devices = ("cpu", "cuda")
    shards = True
    preference = 20
    second_opinion = ("iree", None, "IREE")

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        with needs_extra("xla", "the engine 'xla'"):
            self._loading = importlib.import_module(f"{__name__}.loading")
        self._loader, self.options = self._loading.Loader(), dict(options or {})

    def pipeline(self, job: Job) -> Pipeline:
        self.options = {**pipeline.compiler_options(job), **self.options}
        return pipeline.pipeline(job)

    def donate(self, updates: Mapping[int, int], graph: Graph | None) -> Mapping[int, int]:
        return updates

    def executable(self, code: Code) -> Executable:
        return self._loader.load(code, self.options)

    def mesh(self, axes: MeshAxes, device_type: str) -> Any:
        return self._loading.get_mesh(axes, device_type)

    def plan(self, code: Code) -> Plan:
        return importlib.import_module(f"{__name__}.plan").plan(code)
