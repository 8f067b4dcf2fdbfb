"""Runs PyTorch code on fake tensors for a graph's nodes, under PyTorch's functionalization, and appends what it does.

Only the nodes that need it are traced this way, which is what makes a second trace of the whole program needless.
"""

import copy
import dataclasses
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes, _pop_mode_temporarily

from torchlower.errors import Location
from torchlower.frontends.pytorch.capture.graphs import constant_node
from torchlower.frontends.pytorch.capture.locations import derived, operator_name
from torchlower.frontends.pytorch.capture.repeated_calls import shorten_repeated_calls

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# Export and the tracing modes set process-wide flags. A model holds fake tensors while it is traced, so whatever reads
# a model takes the lock too.
TRACING_LOCK = threading.RLock()


@contextmanager
def outside_tracing() -> Iterator[None]:
    """A context in which tensors are real, even if the caller is one of PyTorch's compilers."""
    # Export's modes lie on one stack for the whole process. If another thread lifted them, the trace would lose calls.
    is_exporting = torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    with ExitStack() as stack:
        if is_exporting:
            stack.enter_context(_disable_current_modes())
        for _ in range(torch._C._len_torch_dispatch_stack()):
            stack.enter_context(_pop_mode_temporarily())
        yield


@contextmanager
def untraced() -> Iterator[None]:
    """Within a trace: a context in which tensors are real, and nothing is recorded."""
    with torch._C.DisableTorchFunction(), outside_tracing():
        yield


def shape_env_of(graph: fx.Graph) -> ShapeEnv | None:
    for node in graph.nodes:
        value = node.meta.get("val")
        owner = value.node if isinstance(value, SYMBOLIC) else getattr(value, "fake_mode", None)
        if owner is not None and owner.shape_env is not None:
            return owner.shape_env
    return None


def symbols_taken(shape_env: ShapeEnv | None) -> int:
    return max(shape_env.unbacked_symint_counter, shape_env.unbacked_symfloat_counter) if shape_env else 0


def fork(shape_env: ShapeEnv | None) -> ShapeEnv:
    """A copy that can take new guards, since the original may belong to the user's program."""
    if shape_env is None:
        return ShapeEnv()
    forked = copy.copy(shape_env)
    containers = {
        name: container for name, container in vars(shape_env).items() if isinstance(container, dict | list | set)
    }
    vars(forked).update({name: copy.copy(container) for name, container in containers.items()})
    forked.deferred_runtime_asserts = {
        symbol: list(container) for symbol, container in forked.deferred_runtime_asserts.items()
    }
    forked.pending_fresh_unbacked_symbols, forked.fake_tensor_cache = [], {}
    forked.frozen = forked.runtime_asserts_frozen = False
    return forked


class _Tracer(proxy_tensor._GraphAppendingTracerEx):
    location = Location()

    def create_arg(self, argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            return constant_node(self.graph, argument)
        if isinstance(argument, SYMBOLIC):
            return argument.node.constant
        return super().create_arg(argument)

    def create_node(
        self, kind: str, target: Any, args: Any, kwargs: Any, name: Any = None, type_expr: Any = None
    ) -> Any:
        node = self.graph.create_node(kind, target, args, kwargs, name)
        node.meta["location"] = derived(self.location, target)
        return node


class _FunctionalMode(FunctionalTensorMode):
    """Records the check of a factorization as it is. PyTorch would order it by a token, which no graph here has."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten._linalg_check_errors.default:
            return function(args[0].from_functional(), *args[1:], **kwargs)
        return super().__torch_dispatch__(function, types, args, kwargs)


class Recorder:
    def __init__(self, graph: fx.Graph, shape_env: ShapeEnv | None, symbols_taken: int = 0) -> None:
        """Sizes that depend on data are numbered from `symbols_taken`, so that those of two recorders stay apart."""
        self._shape_env = fork(shape_env)
        first = max(symbols_taken, self.symbols_taken)
        self._shape_env.unbacked_symint_counter = self._shape_env.unbacked_symfloat_counter = first
        self._guards_seen = len(self._shape_env.guards)
        self._replaced = set(self._shape_env.replacements)
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=self._shape_env)
        self._tracer = _Tracer(graph)
        self._proxy_mode = proxy_tensor.ProxyTorchDispatchMode(self._tracer, tracing_mode="real")
        shorten_repeated_calls(self._proxy_mode)
        self._functional_mode = _FunctionalMode()

    @property
    def symbols_taken(self) -> int:
        return symbols_taken(self._shape_env)

    @contextmanager
    def recording(self, location: Location) -> Iterator[None]:
        self._tracer.location = location
        functionalize = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
        with ExitStack() as stack:
            for context in (TRACING_LOCK, outside_tracing(), torch.inference_mode(False), torch.no_grad()):
                stack.enter_context(context)
            stack.enter_context(torch._C._DisableAutocast())
            stack.enter_context(torch._C._ExcludeDispatchKeyGuard(functionalize))
            for mode in (enable_python_dispatcher(), self._fake_mode, self._proxy_mode, self._functional_mode):
                stack.enter_context(mode)
            yield

    def located(self, node: fx.Node) -> fx.Node:
        """While recording: gives a node that was added by hand the present location."""
        node.meta["location"] = dataclasses.replace(self._tracer.location, operator=operator_name(node.target))
        return node

    def fake(self, node: fx.Node) -> Any:
        """What to compute with, while recording, in place of a node of the graph."""
        with outside_tracing(), self._fake_mode:
            value = pytree.tree_map(self._fresh, node.meta["val"])
            meta = dict(node.meta)
            proxy_tensor.track_tensor_tree(value, fx.Proxy(node, self._tracer), constant=None, tracer=self._tracer)
            node.meta = meta
        return pytree.tree_map_only(torch.Tensor, FunctionalTensor.to_functional, value)

    def _fresh(self, value: Any) -> Any:
        if isinstance(value, SYMBOLIC):
            return type(value)(SymNode(value.node.expr, self._shape_env, value.node.pytype, value.node.hint))
        if not isinstance(value, torch.Tensor):
            return value
        shape, strides = ([self._fresh(size) for size in part] for part in (value.shape, value.stride()))
        fresh = torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
        offset = self._fresh(value.storage_offset())
        if isinstance(offset, int) and offset == 0:
            return fresh
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return fresh.new_empty([offset + torch.sym_max(span, 0)]).as_strided(shape, strides, offset)

    def current(self, value: Any) -> Any:
        """While recording: the node, or nest of nodes and constants, that now holds a computed value."""
        if isinstance(value, tuple | list):
            return [self.current(item) for item in value]
        if isinstance(value, FunctionalTensor):
            if value.is_conj() or value.is_neg():
                value = value.clone()
            value = value.from_functional()
        if not isinstance(value, (torch.Tensor, *SYMBOLIC)):
            return value
        if isinstance(value, torch.SymInt) and value.node.expr.is_Integer:
            return int(value.node.expr)
        slot = proxy_tensor.get_proxy_slot(value, self._tracer, None)
        if slot is None:
            return self._tracer.create_arg(value)
        return (slot.proxy if isinstance(value, torch.Tensor) else slot.force()).node

    def new_guards(self) -> list[sympy.Basic]:
        """What the code recorded since the last call assumed about sizes."""
        guards = [guard.expr for guard in self._shape_env.guards[self._guards_seen :]]
        self._guards_seen = len(self._shape_env.guards)
        return guards

    def fixed_sizes(self) -> dict[sympy.Symbol, int]:
        """The dynamic sizes that the recorded code turned into constants."""
        replacements = self._shape_env.replacements.items()
        return {symbol: int(by) for symbol, by in replacements if symbol not in self._replaced and by.is_Integer}
