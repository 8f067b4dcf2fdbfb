"""IREE, which takes Linalg, TOSA or the Torch dialect, and compiles in this process."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torchlower.engines.engine import Code, Engine, Executable, Job
from torchlower.engines.iree import tuning
from torchlower.errors import needs_extra
from torchlower.ir import Graph
from torchlower.passes.pipeline import Pipeline


class Iree(Engine):
    """`device` is an IREE device URI. `flags` are those of `iree-compile`, and override ours of the same name."""

    name = "iree"
    targets = ("linalg-on-tensors", "tosa", "torch")
    dynamic_shapes = True
    external_weights = True
    raises_assertions = True
    named_parameters = True
    preference = 10
    second_opinion = (
        "iree",
        {"flags": ["--iree-hal-local-target-device-backends=vmvx"]},
        "IREE's reference back end, VMVX,",
    )

    def __init__(self, flags: Sequence[str] = (), device: str = "local-task") -> None:
        with needs_extra("iree", "the engine 'iree'"):
            self.compiler = importlib.import_module(f"{__name__}.compiling").Compiler(flags, device)
            self._handlers = importlib.import_module(f"{__name__}.handlers")
            self._runtime = importlib.import_module(f"{__name__}.runtime").Runtime(device)

    def pipeline(self, job: Job) -> Pipeline:
        return tuning.pipeline(job)

    def donate(self, updates: Mapping[int, int], graph: Graph | None) -> Mapping[int, int]:
        return tuning.windowed_updates(graph, updates) if graph and self._runtime.on_host else {}

    def executable(self, code: Code) -> Executable:
        imports = self._handlers.Imports(code.text)
        return self._runtime.load(self.compiler.compile(replace(code, text=imports.text)), code, imports.modules)
