"""Checks the arguments of a step, and makes a `Batch` of them."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchlower import trees
from torchlower.errors import ArgumentError
from torchlower.frontends.pytorch.capture.training.batch import Batch
from torchlower.frontends.pytorch.capture.training.gradients import autograd_nodes
from torchlower.frontends.pytorch.capture.training.step import Recipe
from torchlower.training.dynamic_shapes import DynamicShapes


class Arguments:
    def __init__(self, recipe: Recipe, dynamic_shapes: Any) -> None:
        parameters = list(inspect.signature(recipe.loss_fn).parameters.values())
        parameters = parameters if parameters and parameters[0].kind is parameters[0].VAR_POSITIONAL else parameters[1:]
        self._positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._dynamic = None if dynamic_shapes is None else DynamicShapes(dynamic_shapes, parameters)
        self._optimizer = recipe.optimizer

    def batch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Batch:
        positional = self._positional[: len(args)] + [f"batch[{i}]" for i in range(len(self._positional), len(args))]
        if twice := kwargs.keys() & positional:
            raise ArgumentError(f"argument '{twice.pop()}' is given twice")
        leaves: list[Any] = []
        inputs = {name: trees.flatten(x, leaves) for name, x in (*zip(positional, args, strict=True), *kwargs.items())}
        for name, tree in inputs.items():
            _refuse_arrays(name, tree)
        for leaf in leaves:
            if leaf.requires_grad:
                _refuse_lost_gradient(leaf, self._optimizer)
        batch = Batch(inputs, positional, leaves, [*args, *kwargs.values()], [{} for _ in leaves])
        return self._dynamic.mark(batch) if self._dynamic else batch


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
