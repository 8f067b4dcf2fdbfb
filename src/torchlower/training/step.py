"""`torchlower.train_step`."""

import inspect
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torchlower import trees
from torchlower.distributed.training import StepSharding
from torchlower.driver.module import Module
from torchlower.driver.options import has_f64, options_to_lower, options_to_run, whole_operators
from torchlower.driver.programs import make_callable, make_module
from torchlower.errors import ArgumentError, LoweringError
from torchlower.frontends.pytorch.capture.export import ambient_autocast
from torchlower.frontends.pytorch.capture.training.batch import Batch
from torchlower.frontends.pytorch.capture.training.gradients import autograd_nodes
from torchlower.frontends.pytorch.capture.training.hyperparameters import map_options
from torchlower.frontends.pytorch.capture.training.optimizers import finish_step, replaced_step
from torchlower.frontends.pytorch.capture.training.snapshot import Snapshot
from torchlower.frontends.pytorch.capture.training.step import Recipe
from torchlower.frontends.pytorch.capture.training.trace import TracedStep, trace_step
from torchlower.frontends.pytorch.capture.whole import keeping_whole
from torchlower.options import CompileOptions, Decompositions
from torchlower.runtime.interrupts import Uninterrupted
from torchlower.runtime.specializations import Specializations
from torchlower.sharding import Sharding
from torchlower.training.variant import Variant

_RECOMPILED = (
    "this training step has been compiled {count} times, now because {cause} changed. Pad batches to a few shapes, "
    "and keep numbers that change in tensors"
)


def train_step(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    loss_fn: Callable[..., Any],
    *,
    engine: str | None = None,
    max_grad_norm: float | None = None,
    before_update: Callable[[torch.nn.Module], object] | None = None,
    decompositions: Decompositions | None = None,
    engine_options: Mapping[str, Any] | None = None,
    winograd: bool = True,
    sharding: Sharding | None = None,
    fallback: str | None = None,
    check_indices: bool = True,
) -> "TrainStep":
    """Compiles `loss_fn(model, *batch)`, its backward pass and `optimizer.step()` into one program.

    `loss_fn` returns the loss, or `(loss, extras)`. `before_update(model)` is traced between the backward pass and the
    update, and may change each parameter's `.grad`. `max_grad_norm` then clips as `clip_grad_norm_` does.
    """
    for name, value, kind in (("model", model, torch.nn.Module), ("optimizer", optimizer, torch.optim.Optimizer)):
        if not isinstance(value, kind):
            raise ArgumentError(f"{name} must be a {kind.__name__}, but is a {type(value).__name__}")
    if not callable(loss_fn):
        raise ArgumentError(f"loss_fn must be a function of (model, *batch), but is a {type(loss_fn).__name__}")
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise ArgumentError(f"max_grad_norm must be positive, but is {max_grad_norm}")
    options = options_to_run(
        engine,
        examples=list(model.parameters()),
        engine_options=engine_options,
        fallback=fallback,
        sharded=sharding is not None,
        decompositions=decompositions,
        winograd=winograd,
        check_indices=check_indices,
    )
    return TrainStep(Recipe(model, optimizer, loss_fn, max_grad_norm, before_update), options, sharding)


class TrainStep:
    """Called with a batch, it takes one step and returns what the loss function returned."""

    def __init__(self, recipe: Recipe, options: CompileOptions, sharding: Sharding | None) -> None:
        self._sharding = sharding
        self._placing = None if sharding is None else StepSharding(sharding, recipe.model)
        self._recipe, self._options = recipe, options
        self._positional = _positional_names(recipe.loss_fn)
        self._number_dtype = _number_dtype(options)
        self._snapshot: Snapshot | None = None
        self._variants: Specializations[Variant] = Specializations(_RECOMPILED)
        self._numbers: dict[str, float] = {}
        self._number_tensors: dict[str, torch.Tensor] = {}
        self._lock = threading.RLock()

    @property
    def compilations(self) -> int:
        return self._variants.builds

    def explain(self) -> str:
        """Which operators of the step that was compiled last run where."""
        return next((variant.function.explain() for variant in self._variants), "No step has been compiled yet.")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        optimizer, batch = self._recipe.optimizer, self._checked_batch(args, kwargs)
        with self._lock:
            snapshot = self._current_snapshot()
            if self._placing:
                batch = replace(batch, leaves=self._placing.whole_batch(batch.names(), batch.leaves))
            containers, objects, values = batch.parts(batch.values)
            anchors = snapshot.anchors + containers
            variant = self._variant_for(snapshot, batch, anchors, objects, values)
            with Uninterrupted():
                result = variant.run(snapshot, batch.leaves, anchors)
            finish_step(optimizer)
        return result

    def lower(
        self, /, *args: Any, target: Any = "stablehlo", keep: Iterable[Any] = (), assertions: bool = True, **kwargs: Any
    ) -> Module:
        """The step as portable MLIR. Parameters, buffers, optimizer state and hyperparameters are named arguments."""
        options = options_to_lower(
            target,
            keep=keep,
            sharded=self._sharding is not None,
            decompositions=self._options.decompositions,
            assertions=assertions,
        )
        with self._lock:
            numbers = {name: _scalar(x, _number_dtype(options)) for name, x in self._read_options()[0].items()}
            snapshot = Snapshot(self._recipe.model, self._recipe.optimizer)  # with first states of the module's own
            program = self._trace(
                snapshot, numbers, self._checked_batch(args, kwargs), options, is_portable=True
            ).program
        return make_module({"main": program}, options)

    def _checked_batch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Batch:
        positional = self._positional[: len(args)] + [f"batch[{i}]" for i in range(len(self._positional), len(args))]
        if twice := kwargs.keys() & positional:
            raise ArgumentError(f"argument '{twice.pop()}' is given twice")
        leaves: list[Any] = []
        inputs = {name: trees.flatten(x, leaves) for name, x in (*zip(positional, args, strict=True), *kwargs.items())}
        for name, tree in inputs.items():
            _refuse_arrays(name, tree)
        for leaf in leaves:
            if leaf.requires_grad:
                _refuse_lost_gradient(leaf, self._recipe.optimizer)
        return Batch(inputs, positional, leaves, [*args, *kwargs.values()])

    def _current_snapshot(self) -> Snapshot:
        if self._snapshot is None or not self._snapshot.is_current():
            if absent := [name for name, x in self._recipe.model.named_parameters() if x.is_meta]:
                remedy = "give it values with torchlower.load_checkpoint"
                raise ArgumentError(f"'{absent[0]}' is on the meta device, so the step can only be lowered; {remedy}")
            if self._placing:
                self._placing.keep_own_parts()
            self._snapshot = Snapshot(self._recipe.model, self._recipe.optimizer)
        return self._snapshot

    def _read_options(self) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """The hyperparameters that are inputs of the program, and the options that are fixed in it."""
        numbers: dict[str, float] = {}
        groups = enumerate(self._recipe.optimizer.param_groups)
        options = [map_options(i, group, lambda name, x: numbers.__setitem__(name, float(x))) for i, group in groups]
        return numbers, options

    def _variant_for(
        self, snapshot: Snapshot, batch: Batch, anchors: list[Any], objects: list[Any], values: list[Any]
    ) -> Variant:
        optimizer = self._recipe.optimizer
        numbers, options = self._read_options()
        for name, number in numbers.items() - self._numbers.items():
            if name not in self._number_tensors:
                self._number_tensors[name] = _scalar(number, self._number_dtype)
            self._number_tensors[name].fill_(number)
            self._numbers[name] = number
        key = (
            [(x.shape, x.dtype, x.device, x.requires_grad) for x in batch.leaves],
            list(batch.inputs.items()),
            list(map(repr, values)),  # 0.0 equals -0.0, and 1 equals True
            batch.positional,
            ambient_autocast(),
            options,
            (type(optimizer).step, replaced_step(optimizer)),
        )
        for variant in self._variants:
            if variant.fits(key, snapshot, numbers, anchors, objects):
                break
        else:
            variant = self._compile(key, snapshot, {name: self._number_tensors[name] for name in numbers}, batch)
            if not variant.fits(key, snapshot, numbers, anchors, objects):
                raise LoweringError(f"'{variant.guards.changed}' changed while the step was compiled", "capture")
        if variant.snapshot is not snapshot:
            # Every such variant lets go of the old tensors, which a loaded checkpoint has replaced.
            for each in (each for each in self._variants if each.layout == snapshot.layout):
                each.move_to(snapshot)
        return variant

    def _trace(
        self,
        snapshot: Snapshot,
        numbers: Mapping[str, torch.Tensor],
        batch: Batch,
        options: CompileOptions,
        is_portable: bool,
    ) -> TracedStep:
        with keeping_whole(whole_operators(options)):
            traced = trace_step(self._recipe, snapshot, numbers, batch, is_portable)
        return (
            replace(traced, program=self._placing.place(traced.program, snapshot.states)) if self._placing else traced
        )

    def _compile(self, key: Any, snapshot: Snapshot, numbers: Mapping[str, torch.Tensor], batch: Batch) -> Variant:
        cause = next((variant.difference(key, snapshot) for variant in self._variants), "")
        traced = self._trace(snapshot, numbers, batch, self._options, is_portable=False)
        variant = Variant(key, traced, make_callable(traced.program, self._options), snapshot)
        return self._variants.add(variant, cause=cause)


def _number_dtype(options: CompileOptions) -> torch.dtype:
    """Eager computes with hyperparameters as Python floats. TOSA has no f64."""
    return torch.float64 if has_f64(options) else torch.float32


def _scalar(number: float, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor(number, dtype=dtype, device="cpu")


def _positional_names(loss_fn: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(loss_fn).parameters.values())[1:]
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _refuse_lost_gradient(tensor: torch.Tensor, optimizer: torch.optim.Optimizer) -> None:
    trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if any(id(getattr(node, "variable", None)) in trained for node in autograd_nodes(tensor)):
        raise ArgumentError(
            "the batch holds a tensor that comes from the optimizer's parameters, and no gradient would flow back "
            "through it; compute it inside loss_fn, or detach it"
        )


def _refuse_arrays(name: str, tree: trees.Tree) -> None:
    if isinstance(tree.value, np.ndarray):
        raise ArgumentError(f"argument '{name}' holds a NumPy array; pass torch.from_numpy of it")
    for child in tree.children:
        _refuse_arrays(name, child)
