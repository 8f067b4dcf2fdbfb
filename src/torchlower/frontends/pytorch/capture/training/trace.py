"""The trace itself: PyTorch's autograd and the optimizer run on fake tensors, and the result is a `Program`."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torchlower import trees
from torchlower.errors import Location, LoweringError, Problem, UnsupportedError
from torchlower.frontends.pytorch.capture.gpu import without_gpu_kernels
from torchlower.frontends.pytorch.capture.graphs import aten, placeholders, plain_graph
from torchlower.frontends.pytorch.capture.locations import users_line
from torchlower.frontends.pytorch.capture.meta import derived_buffers
from torchlower.frontends.pytorch.capture.program import Program, Source, assemble, call_signature
from torchlower.frontends.pytorch.capture.recorder import TRACING_LOCK
from torchlower.frontends.pytorch.capture.sizes import Sizes
from torchlower.frontends.pytorch.capture.training import optimizers
from torchlower.frontends.pytorch.capture.training.hyperparameters import Guard, NumbersAsTensors
from torchlower.frontends.pytorch.capture.training.modules import with_fake_tensors
from torchlower.frontends.pytorch.capture.training.tracer import admitting_nested_compiles, record_users_lines
from torchlower.tensors import home_device, lacks_values


@dataclass(frozen=True)
class Recipe:
    """What the user gave to `train_step`."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    loss_fn: Callable[..., Any]
    max_grad_norm: float | None = None
    before_update: Callable[[torch.nn.Module], object] | None = None


@dataclass(frozen=True)
class TracedStep:
    """If the step creates optimizer state, its outputs are a pair: the loss function's, and that state."""

    program: Program
    guards: frozenset[Guard]
    created: tuple[tuple[str, str], ...]  # the parameter's name and the key, for each piece of that state


def trace_step(
    recipe: Recipe,
    resident: Mapping[str, torch.Tensor],
    states: optimizers.States,
    numbers: Mapping[str, torch.Tensor],
    batch: tuple[Mapping[str, trees.Tree], Sequence[str], Sequence[torch.Tensor]],
) -> TracedStep:
    """`resident` has the model's and the optimizer's tensors, and `numbers` the hyperparameters, all by slot name.

    `batch` is the tree of each argument by name, the names of the positional ones, and the leaves.
    """
    inputs, positional, leaves = batch
    names = [leaf for name, tree in inputs.items() for leaf in tree.leaf_names(name)]
    derived = derived_buffers(recipe.model)
    sources = [Source("resident", name, derived.get(id(x), x), True) for name, x in {**resident, **numbers}.items()]
    step = _Step(recipe, resident, states, numbers, inputs, positional)
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    try:
        with TRACING_LOCK, torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            with mode:
                fakes = [_fake(s.name, s.value, True) for s in sources]
                fakes += [_fake(name, leaf, False) for name, leaf in zip(names, leaves, strict=True)]
            with enable_python_dispatcher(), admitting_nested_compiles(), without_gpu_kernels(fakes):
                module = make_fx(step.run, tracing_mode="fake", _allow_non_fake_inputs=True)(*fakes)
    except Exception as error:
        reason = f"PyTorch could not trace the step: {type(error).__name__}: {error}"
        place = users_line("".join(traceback.format_tb(error.__traceback__)))
        problem = Problem(str(error) if isinstance(error, UnsupportedError) else reason, Location("", *place))
        raise LoweringError([problem], "capture") from error
    graph = plain_graph(module)
    for node in reversed(graph.nodes):
        if getattr(node.target, "namespace", None) == "profiler":
            graph.erase_node(node)
    sources += [Source("input", name) for name in names]
    sources += _lift_outside_tensors(graph, sources, mode)
    program = assemble(graph, sources, call_signature(inputs, positional, step.outputs, ()), Sizes(), "external")
    return TracedStep(program, frozenset(step.guards), step.created)


def _fake(name: str, tensor: torch.Tensor, is_resident: bool) -> torch.Tensor:
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not lacks_values(tensor)
    if tensor.layout != torch.strided or wraps:
        raise UnsupportedError(f"'{name}' is a sparse tensor or a subclass that wraps others; only dense ones train")
    fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=home_device(tensor))
    if isinstance(tensor, torch.nn.Parameter) and is_resident:
        return torch.nn.Parameter(fake, tensor.requires_grad)
    return fake.requires_grad_(tensor.requires_grad and tensor.is_leaf)


def _lift_outside_tensors(graph: fx.Graph, sources: Sequence[Source], mode: FakeTensorMode) -> list[Source]:
    """Makes arguments of the tensors that the loss function closes over, so that they are read on every step."""
    known = {id(s.value): node for s, node in zip(sources, placeholders(graph), strict=True) if s.kind == "resident"}
    lifted: list[Source] = []
    for node in list(graph.nodes):
        tensor = node.meta.get("attribute")
        if not isinstance(tensor, torch.Tensor) or all(u.target is aten.lift_fresh_copy.default for u in node.users):
            continue
        if isinstance(tensor, FakeTensor):
            raise LoweringError(
                "the step uses a tensor that an earlier trace left behind, in a cache perhaps", "capture"
            )
        if id(tensor) not in known:
            with graph.inserting_after(placeholders(graph)[-1]):
                known[id(tensor)] = graph.placeholder(f"captured_{len(lifted)}")
            known[id(tensor)].meta["val"] = mode.from_tensor(tensor.detach())
            lifted.append(Source("resident", f"loss_fn.captured.{len(lifted)}", tensor, True))
        node.replace_all_uses_with(known[id(tensor)])
        graph.erase_node(node)
    return lifted


@dataclass
class _Step:
    recipe: Recipe
    resident: Mapping[str, torch.Tensor]
    states: optimizers.States
    numbers: Mapping[str, torch.Tensor]
    inputs: Mapping[str, trees.Tree]
    positional: Sequence[str]

    def __post_init__(self) -> None:
        self._values = {name: float(number) for name, number in self.numbers.items()}
        self._dtype = next((number.dtype for number in self.numbers.values()), torch.float64)
        self._fakes: dict[int, torch.Tensor] = {}

    def _fake_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._fakes[id(tensor)]

    def run(self, *fakes: torch.Tensor) -> tuple[Any, ...]:
        record_users_lines()
        recipe, remaining = self.recipe, iter(fakes)
        self._fakes = {id(tensor): next(remaining) for tensor in self.resident.values()}
        numbers = {name: next(remaining) for name in self.numbers}
        batch = {name: tree.build(remaining) for name, tree in self.inputs.items()}
        storages = {name: self._fake_of(x).untyped_storage() for name, x in self.resident.items()}
        self._copy_hooks()
        with with_fake_tensors(recipe.model, self._fake_of) as keep_assignments:
            result = recipe.loss_fn(recipe.model, *[batch.pop(name) for name in self.positional], **batch)
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                self._backward(result[0] if isinstance(result, tuple | list) and result else result)
                self._adjust_gradients()
                keep_assignments()
                with NumbersAsTensors(numbers, self._values, self._dtype) as mode:
                    created = optimizers.update(recipe.optimizer, self.states, self._fake_of, numbers)
        names = {id(tensor): name for name, tensor in self.resident.items()}
        for name, tensor in self.resident.items():
            if self._fake_of(tensor).untyped_storage() is not storages[name]:
                raise UnsupportedError(f"the step assigns to the `.data` of '{name}'; write it with `copy_`")
        leaves: list[Any] = []
        self.guards, self.created = mode.guards, tuple((names[id(parameter)], key) for parameter, key in created)
        self.outputs = trees.flatten((result, list(created.values())) if created else result, leaves)
        return tuple(leaves)

    def _copy_hooks(self) -> None:
        for tensor in self.resident.values():
            for hook in (tensor._backward_hooks or {}).values() if self._fake_of(tensor).requires_grad else ():
                self._fake_of(tensor).register_hook(hook)
            for hook in (tensor._post_accumulate_grad_hooks or {}).values() if tensor.requires_grad else ():
                self._fake_of(tensor).register_post_accumulate_grad_hook(hook)

    def _backward(self, loss: Any) -> None:
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            given = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise UnsupportedError(f"loss_fn must return one number in a tensor, or (loss, extras), but gave {given}")
        if not loss.requires_grad:
            raise UnsupportedError("the loss does not depend on any parameter that requires a gradient")
        nodes = autograd_nodes(loss)
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        if all(isinstance(leaf, FakeTensor) for leaf in leaves):
            loss.backward()
            return
        # The loss function closes over real tensors, whose own `.grad` must not be touched.
        if any(node.name() == "CheckpointFunctionBackward" for node in nodes):
            raise UnsupportedError("a checkpoint in this step needs use_reentrant=False")
        leaves = [leaf for leaf in leaves if isinstance(leaf, FakeTensor) or id(leaf) in self._fakes]
        for leaf, grad in zip(leaves, torch.autograd.grad(loss, leaves, allow_unused=True), strict=True):
            owner = self._fakes.get(id(leaf), leaf)
            if grad is not None:
                owner.grad = grad.clone() if owner.grad is None else owner.grad + grad

    def _adjust_gradients(self) -> None:
        if self.recipe.before_update is not None:
            with torch.no_grad():
                self.recipe.before_update(self.recipe.model)
        if self.recipe.max_grad_norm is not None:
            parameters = [self._fake_of(p) for group in self.recipe.optimizer.param_groups for p in group["params"]]
            torch.nn.utils.clip_grad_norm_(parameters, self.recipe.max_grad_norm, foreach=False)


def autograd_nodes(tensor: torch.Tensor) -> list[Any]:
    """All that a backward pass from the tensor would run. A node that has a `variable` stands for that leaf."""
    nodes = [torch.autograd.graph.get_gradient_edge(tensor).node]
    seen = {None, *nodes}
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes
