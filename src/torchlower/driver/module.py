"""A lowered module: MLIR text, and the signature of each function in it."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchlower.driver.compiler import TextCompiler
from torchlower.driver.operation import Operation, portable_artifact
from torchlower.engines.engine import Plan, default_engine
from torchlower.errors import LoweringError
from torchlower.frontends.pytorch.capture.program import Program
from torchlower.runtime.compiled import CompiledFunctions
from torchlower.runtime.on_mesh import compiled_function
from torchlower.serialization import saving
from torchlower.serialization.loading import read_record
from torchlower.serialization.record import ModuleRecord
from torchlower.serialization.weights import Checkpoint, require_values, with_checkpoint
from torchlower.signature import Signature
from torchlower.targets.target import get_target


class Module:
    """What `lower` gives. A pipeline lowers it further in place, by replacing its record."""

    def __init__(self, record: ModuleRecord, programs: Mapping[str, Program] | None = None) -> None:
        self.record = record
        self.programs = programs  # the ATen graphs, if the text was written from those

    @property
    def target(self) -> str:
        return self.record.options.target

    @property
    def signatures(self) -> dict[str, Signature]:
        return dict(self.record.signatures)

    @property
    def signature(self) -> Signature:
        """The signature of the only function, or of `main`."""
        return next(iter(self.signatures.values())) if len(self.signatures) == 1 else self.signatures["main"]

    def __str__(self) -> str:
        return str(self.record.text)

    def dump(self) -> None:
        """Prints the text to standard error."""
        sys.stderr.writelines(self.record.text.chunks())

    @property
    def operation(self) -> Operation:
        return Operation(self.record.text, get_target(self.target))

    def __getattr__(self, name: str) -> Any:
        hint = "; it is not an mlir.ir.Module, so parse str(module) with your own build of MLIR to walk its operations"
        raise AttributeError(f"a torchlower Module has no attribute '{name}'{hint * (name in ('body', 'context'))}")

    def save_artifact(self, path: str | os.PathLike[str], *, version: str | None = None) -> None:
        """Writes a StableHLO portable artifact, by default for the version that was current 12 weeks before XLA's."""
        if not get_target(self.target).in_jaxlib:
            raise LoweringError(f"a portable artifact holds StableHLO, but the module is {self.target}", "options")
        artifact = portable_artifact(self.record.text, version)
        with saving.replacing(Path(path)) as draft:
            draft.write_bytes(artifact)

    def save(self, path: Any) -> None:
        """Writes MLIR that `torchlower.load` can run, and any external weights to a safetensors file beside it."""
        saving.save(self.record, path)

    def compile(
        self,
        engine: str | None = None,
        *,
        engine_options: Mapping[str, Any] | None = None,
        weights: Checkpoint | None = None,
    ) -> Any:
        """Runs the very text that `str` gives. With several functions, each is an attribute of the result."""
        tensors = self.record.tensors
        tensors = tensors if weights is None else with_checkpoint(self.signatures, tensors, weights)
        require_values(tensors)
        compiled = {
            name: compiled_function(signature, tensors[name], self._compiler(name, engine, engine_options))
            for name, signature in self.signatures.items()
        }
        return next(iter(compiled.values())) if len(compiled) == 1 else CompiledFunctions(compiled)

    def plan(self, function: str | None = None) -> Plan:
        """Partitions and compiles a function for its mesh, which needs neither the devices nor the weights."""
        function = function or ("main" if "main" in self.signatures else next(iter(self.signatures)))
        if function not in self.signatures:
            raise LoweringError(f"the module has no function '{function}'", "options")
        if not get_target(self.target).shards or self.signatures[function].symbols:
            raise LoweringError("a plan needs StableHLO with static sizes", "options")
        return self._compiler(function).plan()

    def _compiler(self, name: str, engine: str | None = None, engine_options: Any = None) -> TextCompiler:
        engine = engine or default_engine(target=self.target)
        return TextCompiler(
            self.record, name, replace(self.record.options, engine=engine, engine_options=engine_options)
        )


def load(path: str | os.PathLike[str], *, weights: Checkpoint | None = None) -> Module:
    """Reads what `Module.save` wrote. It needs none of the model's source, and runs no Python from the file.

    `weights` replace the saved ones: a safetensors file, a sharded checkpoint's index or folder, a state dict, or a
    list of these in which later ones win.
    """
    return Module(read_record(path, weights))
