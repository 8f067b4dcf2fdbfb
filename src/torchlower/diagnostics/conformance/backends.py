"""Ways to run one lowered function."""

from collections.abc import Sequence

import torch

from torchlower.driver.compiler import Compiler, EngineChoice
from torchlower.driver.pipeline import Function
from torchlower.engines import Executable, get_engine
from torchlower.ir import TensorType
from torchlower.ir.interpreter import interpret, substitute_attribute
from torchlower.options import TargetOptions
from torchlower.passes.checks import assertions_as_result
from torchlower.runtime.arguments import Symbols
from torchlower.runtime.boundary import adapt, raising_failures
from torchlower.runtime.compiled import CompiledFunction, Source
from torchlower.targets import get_target
from torchlower.tensors import to_array, to_tensor

BACKENDS = ("interpreter", "xla", "iree", "tosa")


class _Interpreter:
    per_size = False

    def __init__(self, function: Function) -> None:
        self._graph = function.graph

    def __call__(self, symbols: Symbols) -> Executable:
        def run(arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            return [to_tensor(array.copy()) for array in interpret(self._graph, list(map(to_array, arguments)))]

        return run


class _RefinedByXla:
    """Hands XLA the dynamic text to refine, where the callable would put the sizes into the IR."""

    per_size = True

    def __init__(self, function: Function) -> None:
        self._function = function

    def __call__(self, symbols: Symbols) -> Executable:
        target, options = get_target("stablehlo"), TargetOptions()
        graph, messages = assertions_as_result(self._function.graph)
        legal = target.legalize(graph, options)
        arguments = [TensorType(substitute_attribute(x.shape, symbols), x.dtype) for x in legal.arguments]
        results = [result.type for result in legal.results]
        loaded = get_engine("xla").load(str(target.write({"main": legal}, options)), "main", arguments, results)
        return adapt(raising_failures(loaded, messages), self._function.signature, arguments, results[bool(messages) :])


def load(function: Function, backend: str, *, tune: bool = False) -> CompiledFunction:
    source: Source
    if backend == "interpreter":
        source = _Interpreter(function)
    elif backend == "xla" and function.signature.symbols:
        source = _RefinedByXla(function)
    else:
        source = Compiler(function, EngineChoice(backend, tune=tune), TargetOptions())
    return CompiledFunction(function.signature, function.tensors, source)
