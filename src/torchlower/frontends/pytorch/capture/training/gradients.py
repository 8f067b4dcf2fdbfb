"""The backward pass, on fake tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.graph import _engine_run_backward

from torchlower.errors import UnsupportedError


def backward(loss: Any, fakes: Mapping[int, torch.Tensor], divisor: int) -> None:
    """As `(loss / divisor).backward()`."""
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        given = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise UnsupportedError(f"loss_fn must return one number in a tensor, or (loss, extras), but gave {given}")
    if not loss.requires_grad:
        raise UnsupportedError("the loss does not depend on any parameter that requires a gradient")
    loss = loss if divisor == 1 else loss / divisor
    nodes = autograd_nodes(loss)
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    if all(isinstance(leaf, FakeTensor) for leaf in leaves):
        # Unlike `loss.backward()`, this leaves the trace's function modes on for hooks and checkpoints.
        seed = torch.ones_like(loss)
        _engine_run_backward((loss,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True)
        return
    # The loss function closes over real tensors, whose own `.grad` must not be touched.
    if any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        raise UnsupportedError("a checkpoint in this step needs use_reentrant=False")
    leaves = [leaf for leaf in leaves if isinstance(leaf, FakeTensor) or id(leaf) in fakes]
    for leaf, grad in zip(leaves, torch.autograd.grad(loss, leaves, allow_unused=True), strict=True):
        owner = fakes.get(id(leaf), leaf)
        if grad is not None:
            owner.grad = grad.clone() if owner.grad is None else owner.grad + grad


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
