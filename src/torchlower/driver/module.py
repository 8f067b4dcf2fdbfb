"""A lowered module: MLIR text, and the signature of each function in it."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from torchlower.driver.compiler import Compiler, EngineChoice
from torchlower.driver.operation import Operation, portable_artifact
from torchlower.driver.pipeline import Function
from torchlower.engines import TARGET_OF_ENGINE, Plan
from torchlower.errors import LoweringError, needs_extra
from torchlower.frontends.pytorch.capture.program import Program
from torchlower.frontends.torch_dialect import writing
from torchlower.options import TargetOptions
from torchlower.runtime.compiled import CompiledFunctions, Source
from torchlower.runtime.in_place import held_arguments
from torchlower.runtime.on_mesh import compiled_function
from torchlower.serialization import saving
from torchlower.serialization.entries import Entry, TextSource
from torchlower.serialization.weights import Checkpoint, require_values, with_checkpoint
from torchlower.signature import Signature
from torchlower.targets import get_target, write_module
from torchlower.targets.finite import without_infinities
from torchlower.targets.text import Text

TORCH_DIALECT = ("raw", "torch")


@dataclass(frozen=True)
class Contents:
    """All that a module holds. Each mapping is by function name."""

    target: str
    text: Text
    signatures: Mapping[str, Signature]
    tensors: Mapping[str, Mapping[str, torch.Tensor]]  # weights and state, by slot name
    options: TargetOptions = field(default_factory=TargetOptions)
    functions: Mapping[str, Function] = field(default_factory=dict)  # the IR, if the text was written from it
    programs: Mapping[str, Program] = field(default_factory=dict)  # the ATen graphs, if it was written from those
    entries: Mapping[str, Entry] = field(default_factory=dict)  # where the text's types may not be the signature's
    keep: frozenset[Any] = frozenset()  # the operators that `programs` hold whole, and later pipelines will too

    @staticmethod
    def of_functions(functions: Mapping[str, Function], target: str, options: TargetOptions) -> "Contents":
        dialect = get_target(target)
        legal = {name: dialect.legalize(function.graph, options) for name, function in functions.items()}
        signatures = {name: function.signature for name, function in functions.items()}
        text = write_module(target, legal, options, {name: each.partitioning() for name, each in signatures.items()})
        text = text if options.infinities else without_infinities(text)
        entries = {name: Entry.of_graph(graph) for name, graph in legal.items()}
        tensors = {name: function.tensors for name, function in functions.items()}
        return Contents(target, text, signatures, tensors, options, functions=dict(functions), entries=entries)

    @staticmethod
    def of_programs(
        programs: Mapping[str, Program], target: str, keep: frozenset[Any], options: TargetOptions
    ) -> "Contents":
        text = writing.write(programs, target, keep, options)
        signatures = {name: program.signature for name, program in programs.items()}
        tensors = {name: program.tensors for name, program in programs.items()}
        return Contents(target, text, signatures, tensors, options, programs=dict(programs), keep=keep)


class Module:
    """What `lower` gives. A pipeline lowers it further in place, by replacing its contents."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents

    @property
    def target(self) -> str:
        return self.contents.target

    @property
    def signatures(self) -> dict[str, Signature]:
        return dict(self.contents.signatures)

    @property
    def signature(self) -> Signature:
        """The signature of the only function, or of `main`."""
        return next(iter(self.signatures.values())) if len(self.signatures) == 1 else self.signatures["main"]

    def __str__(self) -> str:
        return str(self.contents.text)

    def dump(self) -> None:
        """Prints the text to standard error."""
        sys.stderr.writelines(self.contents.text.chunks())

    @property
    def operation(self) -> Operation:
        return Operation(self.contents.text, self.target)

    def __getattr__(self, name: str) -> Any:
        hint = "; it is not an mlir.ir.Module, so parse str(module) with your own build of MLIR to walk its operations"
        raise AttributeError(f"a torchlower Module has no attribute '{name}'{hint * (name in ('body', 'context'))}")

    def save_artifact(self, path: str | os.PathLike[str], *, version: str | None = None) -> None:
        """Writes a StableHLO portable artifact, by default for the version that was current 12 weeks before XLA's."""
        if self.target != "stablehlo":
            raise LoweringError(f"a portable artifact holds StableHLO, but the module is {self.target}", "options")
        artifact = portable_artifact(self.contents.text, version)
        with saving.replacing(Path(path)) as draft:
            draft.write_bytes(artifact)

    def save(self, path: Any) -> None:
        """Writes MLIR that `torchlower.load` can run, and any external weights to a safetensors file beside it."""
        saving.save(self.contents, path)

    def compile(
        self,
        engine: str | None = None,
        *,
        engine_options: Mapping[str, Any] | None = None,
        weights: Checkpoint | None = None,
    ) -> Any:
        """Runs the module as it is, untuned. With several functions, each is an attribute of the result."""
        engines = {target: name for name, target in TARGET_OF_ENGINE.items()}
        choice = EngineChoice(engine or engines.get(self.target, "iree"), engine_options, self.target, tune=False)
        tensors = self.contents.tensors
        tensors = tensors if weights is None else with_checkpoint(self.signatures, tensors, weights)
        require_values(tensors)
        compiled = {
            name: compiled_function(signature, tensors[name], self._source(name, choice))
            for name, signature in self.signatures.items()
        }
        return next(iter(compiled.values())) if len(compiled) == 1 else CompiledFunctions(compiled)

    def plan(self, function: str | None = None) -> Plan:
        """Partitions and compiles a function for its mesh, which needs neither the devices nor the weights."""
        function = function or ("main" if "main" in self.signatures else next(iter(self.signatures)))
        if function not in self.signatures:
            raise LoweringError(f"the module has no function '{function}'", "options")
        signature = self.signatures[function]
        if self.target != "stablehlo" or signature.symbols:
            raise LoweringError("a plan needs StableHLO with static sizes", "options")
        with needs_extra("xla", "a plan"):
            from torchlower.engines.xla.plan import plan
        types = [slot.type for slot in signature.arguments]
        return plan(str(self), function, types, held_arguments(signature).updates, signature.mesh)

    def _source(self, name: str, choice: EngineChoice) -> Source:
        function, options = self.contents.functions.get(name), self.contents.options
        if function and options.infinities:
            return Compiler(function, choice, options)
        signature = self.contents.signatures[name]
        entry = self.contents.entries.get(name) or Entry.of_signature(signature)
        entry = entry.with_checks(function.graph, signature) if function and self.target == "stablehlo" else entry
        return TextSource(self.contents.text, self.target, name, signature, entry, choice)
