"""A lowered module: MLIR text, and the signature of each function in it."""

import functools
from collections.abc import Mapping
from typing import Any

from torchlower.engines import TARGET_OF_ENGINE
from torchlower.options import TargetOptions
from torchlower.runtime.compiled import CompiledFunction, CompiledFunctions
from torchlower.runtime.compiler import Compiler, EngineChoice
from torchlower.runtime.pipeline import Function
from torchlower.signature import Signature
from torchlower.targets import get_target


class Module:
    def __init__(self, functions: Mapping[str, Function], target: str, options: TargetOptions) -> None:
        self.target = target
        self._functions, self._options = dict(functions), options
        dialect = get_target(target)
        self._text = dialect.write({name: dialect.legalize(f.graph, options) for name, f in functions.items()}, options)

    @functools.cached_property
    def signatures(self) -> dict[str, Signature]:
        return {name: function.signature for name, function in self._functions.items()}

    @property
    def signature(self) -> Signature:
        """The signature of the only function, or of `main`."""
        return next(iter(self.signatures.values())) if len(self.signatures) == 1 else self.signatures["main"]

    def __str__(self) -> str:
        return str(self._text)

    def save(self, path: Any) -> None:
        with open(path, "w", encoding="utf-8") as file:
            file.writelines(self._text.chunks())

    def compile(self, engine: str | None = None, *, engine_options: Mapping[str, Any] | None = None) -> Any:
        """Runs the module as it is, untuned. With several functions, each is an attribute of the result."""
        engine = engine or next(name for name, target in TARGET_OF_ENGINE.items() if target == self.target)
        choice = EngineChoice(engine, engine_options, self.target, tune=False)
        compiled = {
            name: CompiledFunction(f.signature, f.tensors, Compiler(f, choice, self._options))
            for name, f in self._functions.items()
        }
        return next(iter(compiled.values())) if len(compiled) == 1 else CompiledFunctions(compiled)
