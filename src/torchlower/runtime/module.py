"""A lowered module: MLIR text, and the signature of each function in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from torchlower.capture.program import Program
from torchlower.engines import TARGET_OF_ENGINE, Executable, get_engine
from torchlower.errors import LoweringError
from torchlower.options import TargetOptions
from torchlower.runtime.arguments import Symbols
from torchlower.runtime.compiled import CompiledFunction, CompiledFunctions, Source
from torchlower.runtime.compiler import Compiler, EngineChoice
from torchlower.runtime.pipeline import Function
from torchlower.signature import Signature
from torchlower.targets import get_target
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

    @staticmethod
    def of_functions(functions: Mapping[str, Function], target: str, options: TargetOptions) -> "Contents":
        dialect = get_target(target)
        text = dialect.write({name: dialect.legalize(f.graph, options) for name, f in functions.items()}, options)
        signatures = {name: function.signature for name, function in functions.items()}
        tensors = {name: function.tensors for name, function in functions.items()}
        return Contents(target, text, signatures, tensors, options, functions=dict(functions))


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

    def save(self, path: Any) -> None:
        with open(path, "w", encoding="utf-8") as file:
            file.writelines(self.contents.text.chunks())

    def compile(self, engine: str | None = None, *, engine_options: Mapping[str, Any] | None = None) -> Any:
        """Runs the module as it is, untuned. With several functions, each is an attribute of the result."""
        engines = {target: name for name, target in TARGET_OF_ENGINE.items()}
        choice = EngineChoice(engine or engines.get(self.target, "iree"), engine_options, self.target, tune=False)
        compiled = {
            name: CompiledFunction(signature, self.contents.tensors[name], self._source(name, choice))
            for name, signature in self.signatures.items()
        }
        return next(iter(compiled.values())) if len(compiled) == 1 else CompiledFunctions(compiled)

    def _source(self, name: str, choice: EngineChoice) -> Source:
        if name in self.contents.functions:
            return Compiler(self.contents.functions[name], choice, self.contents.options)
        return _TorchSource(self.contents, name, choice)


class _TorchSource:
    """Hands Torch-dialect text, whose functions have just the types of their signatures, to an engine."""

    per_size = False

    def __init__(self, contents: Contents, name: str, choice: EngineChoice) -> None:
        self._contents, self._name, self._engine = contents, name, get_engine(choice.name, choice.options)
        if contents.target not in self._engine.targets:
            reads = ", ".join(self._engine.targets)
            reason = f"the engine '{choice.name}' reads {reads}, but the module is {contents.target}"
            raise LoweringError(reason, "engine")

    def __call__(self, symbols: Symbols) -> Executable:
        signature = self._contents.signatures[self._name]
        arguments, results = ([slot.type for slot in slots] for slots in (signature.arguments, signature.results))
        return self._engine.load(str(self._contents.text), self._name, arguments, results)
