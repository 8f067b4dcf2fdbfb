"""Programs that take gradients or use `vmap` and the other transforms of `torch.func`.

Export records operators before autograd and the transforms have had their turn. For these programs it is made to
record what comes out of both: plain operators on plain tensors, those of the backward pass included.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.fx.experimental import proxy_tensor
from torch.overrides import TorchFunctionMode

from torchlower.frontends.pytorch.capture.attributes import Snapshot
from torchlower.frontends.pytorch.capture.retracing import Findings, Retrace

_DIFFERENTIATES = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)


def _is_transform(function: Any) -> bool:
    return getattr(function, "__module__", None) == "torch._functorch.predispatch"


def has_transforms(module: fx.GraphModule) -> bool:
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    return any(_is_transform(node.target) for graph in graphs for node in graph.nodes)


class NoticeTransforms(TorchFunctionMode):
    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self._findings = findings

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling() and (
            function in _DIFFERENTIATES
            or _is_transform(function)
            or torch._C._functorch.peek_interpreter_stack() is not None
        ):
            self._findings.below_autograd = True
            raise Retrace
        return function(*args, **(kwargs or {}))


@contextmanager
def _keeping_grads(model: Any, inputs: Sequence[Any]) -> Iterator[None]:
    """`backward` accumulates into `.grad`, which is no part of the lowered program."""
    reachable = [*(entry.value for entry in Snapshot({"": model}).entries()), *inputs]
    saved = [(x, x.grad) for x in {id(x): x for x in reachable}.values() if isinstance(x, torch.Tensor) and x.is_leaf]
    try:
        for x, _ in saved:
            x.grad = None
        yield
        if any(x.grad is not None for x, _ in saved):
            warnings.warn("the lowered program neither reads nor writes `.grad`; use train_step to train", stacklevel=2)
    finally:
        for x, grad in saved:
            x.grad = grad


@contextmanager
def recording_below_autograd(model: Any, inputs: Sequence[Any]) -> Iterator[None]:
    """Within export's trace."""
    tracer = proxy_tensor.get_proxy_mode().tracer
    with ExitStack() as stack:
        stack.enter_context(_keeping_grads(model, inputs))
        stack.enter_context(mock.patch.object(proxy_tensor._CURRENT_MAKE_FX_TRACER, "pre_dispatch", False))  # subgraphs
        stack.enter_context(proxy_tensor._temp_remove_pre_dispatch_torch_function_mode())
        stack.enter_context(proxy_tensor.disable_proxy_modes_tracing())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(proxy_tensor.ProxyTorchDispatchMode(tracer, "real"))
        yield
