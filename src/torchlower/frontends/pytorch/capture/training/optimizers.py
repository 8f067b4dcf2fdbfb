"""Runs an optimizer's own `step` on fake tensors, leaving the user's object alone."""

import collections
import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from torchlower.errors import UnsupportedError
from torchlower.frontends.pytorch.capture.training.hyperparameters import map_options

States = Mapping[torch.Tensor, Mapping[str, Any]]

# These branch in Python on the step count, except in the form that they have for CUDA graphs.
_NEED_CAPTURABLE = (torch.optim.RAdam, torch.optim.ASGD)


def _copy_of(optimizer: Optimizer, groups: Sequence[dict[str, Any]], states: States) -> Any:
    copy = object.__new__(type(optimizer))
    vars(copy).update({name: value for name, value in vars(optimizer).items() if name != "step"})
    copy.param_groups, copy.state = list(groups), collections.defaultdict(dict, {p: dict(s) for p, s in states.items()})
    copy._optimizer_step_pre_hooks, copy._optimizer_step_post_hooks = {}, {}
    for group in groups:
        group.update({key: False for key in ("foreach", "fused", "capturable") if key in group})
    return copy


def first_states(optimizer: Optimizer) -> dict[torch.Tensor, dict[str, Any]]:
    """The state that PyTorch's optimizers would make in their first step, for the parameters that have none.

    With it, the first step is the same program as all later ones. Other optimizers make theirs in a program of its own.
    """
    made: dict[torch.Tensor, dict[str, Any]] = {}
    if not type(optimizer).step.__module__.startswith("torch.optim.") or not hasattr(optimizer, "_init_group"):
        return made
    for group in optimizer.param_groups:
        missing = [p for p in group["params"] if p.requires_grad and not optimizer.state.get(p)]
        if isinstance(optimizer, torch.optim.SGD):
            if group["momentum"] and not group["dampening"]:  # then starting from zero gives the first gradient
                made.update({p: {"momentum_buffer": torch.zeros_like(p)} for p in missing})
            continue
        aliases = [p.detach() for p in missing]
        for alias in aliases:
            alias.grad = alias.detach()
        copy = _copy_of(optimizer, [{**group, "params": aliases}], {})
        lists: list[list[Any]] = [[] for _ in inspect.signature(copy._init_group).parameters]
        copy._init_group(copy.param_groups[0], *lists[1:])
        made.update({p: copy.state[alias] for p, alias in zip(missing, aliases, strict=True)})
    return made


def update(
    optimizer: Optimizer,
    states: States,
    fake_of: Callable[[torch.Tensor], torch.Tensor],
    numbers: Mapping[str, torch.Tensor],
) -> dict[tuple[torch.Tensor, str], torch.Tensor]:
    """Takes one step on the fake tensors, and returns the state that the step created, by parameter and key."""
    groups = [
        {
            **group,
            **map_options(at, group, lambda name, _: numbers[name]),
            "params": list(map(fake_of, group["params"])),
        }
        for at, group in enumerate(optimizer.param_groups)
    ]
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    before = {
        fake_of(p): {key: fake_of(x) if isinstance(x, torch.Tensor) else x for key, x in states.get(p, {}).items()}
        for p in parameters
    }
    copy = _copy_of(optimizer, groups, before)
    is_captured = isinstance(optimizer, _NEED_CAPTURABLE)
    for group in groups if is_captured else ():
        group["capturable"] = True
    options, step = [dict(group) for group in groups], type(optimizer).step
    with torch.compiler._compile_session_context() if is_captured else contextlib.nullcontext():
        (step.__wrapped__ if getattr(step, "hooked", False) else step)(copy)
    for old, group in zip(options, groups, strict=True):
        if changed := [key for key in group if key not in old or group[key] is not old[key]]:
            raise UnsupportedError(f"the optimizer's step changes the option '{changed[0]}'; keep it in its state")
    created, replaced = {}, []
    for parameter in parameters:
        old = before[fake_of(parameter)]
        for key, new in copy.state[fake_of(parameter)].items():
            if new is old.get(key):
                continue
            if not isinstance(new, torch.Tensor):
                raise UnsupportedError(
                    f"the optimizer keeps '{key}' as a Python {type(new).__name__}; make it a tensor"
                )
            if isinstance(old.get(key), torch.Tensor):
                replaced.append((f"the optimizer's '{key}'", old[key], new))
            else:
                created[parameter, key] = new
    overwrite(replaced)
    return created


def overwrite(replaced: Sequence[tuple[str, torch.Tensor, Any]]) -> None:
    """Turns assignments of new tensors into writes to the old ones, which is how state outlives a call."""
    for name, old, new in replaced:
        if not isinstance(new, torch.Tensor) or (new.shape, new.dtype) != (old.shape, old.dtype):
            raise UnsupportedError(f"the step replaces {name} with something of another shape or type")
    with torch.no_grad():
        for (_, old, _), new in zip(replaced, [new.clone() for _, _, new in replaced], strict=True):
            old.copy_(new)
