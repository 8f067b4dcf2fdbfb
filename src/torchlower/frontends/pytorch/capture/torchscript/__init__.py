"""TorchScript modules and functions, as Python ones that interpret their graphs and that export can therefore trace."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torchlower.errors import UnsupportedError
from torchlower.frontends.pytorch.capture.attributes import Snapshot
from torchlower.frontends.pytorch.capture.torchscript.interpreter import run_graph

_SCRIPTS = (torch.jit.ScriptModule, torch.jit.ScriptFunction)


def _parameter(argument: Any) -> inspect.Parameter:
    default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
    return inspect.Parameter(argument.name.replace(".", "_"), inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)


def _as_function(script: Any, receiver: tuple[Any, ...] = ()) -> Callable[..., Any]:
    graph = script.inlined_graph
    signature = inspect.Signature(list(map(_parameter, script.schema.arguments[len(receiver) :])))

    def function(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return run_graph(graph, [*receiver, *bound.args])

    vars(function)["__signature__"] = signature
    return function


class _Interpreted(nn.Module):
    """It holds the script module's own tensors, under the same names."""

    def __init__(self, script: Any) -> None:
        super().__init__()
        if script._get_forward_hooks() or script._get_forward_pre_hooks():
            raise UnsupportedError("a TorchScript module with forward hooks is not supported")
        self._modules.update({name: _Interpreted(child) for name, child in torch._C.ModuleDict(script).items()})
        for name, weight in torch._C.ParameterDict(script).items():
            self._parameters[name] = (
                weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, weight.requires_grad)
            )
        self._buffers.update(torch._C.BufferDict(script).items())
        registered = {*self._modules, *self._parameters, *self._buffers}
        attributes = torch._C._jit_debug_module_iterators(script)["named_attributes"]
        self.__dict__.update({name: value for name, value in attributes if name not in registered})


def _as_module(script: Any, method: str = "forward") -> nn.Module:
    module = _Interpreted(script)
    methods = {name: _as_function(script._get_method(name), (module,)) for name in script._method_names()}
    module.__dict__.update(methods | ({"forward": methods[method]} if method in methods else {}))
    return module


def as_python(model: Any) -> Any:
    """Anything that is not TorchScript is given back as it is."""
    if isinstance(model, torch.jit.ScriptModule):
        return _as_module(model._c)
    if isinstance(model, torch._C.ScriptMethod):
        return _as_module(model.owner, model.name)
    return _as_function(model) if isinstance(model, torch.jit.ScriptFunction) else model


@contextmanager
def scripts_as_python(model: nn.Module) -> Iterator[None]:
    """Replaces the TorchScript that the model holds or refers to."""
    found = [entry for entry in Snapshot({"": model}).entries() if isinstance(entry.value, _SCRIPTS)]
    replacements = {id(entry.value): as_python(entry.value) for entry in found}
    try:
        for entry in found:
            entry.put(replacements[id(entry.value)])
        yield
    finally:
        for entry in found:
            entry.put(entry.value)
