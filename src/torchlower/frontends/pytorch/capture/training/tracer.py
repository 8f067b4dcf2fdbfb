"""Adjustments to `make_fx`, for the length of one trace."""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo
from torch.fx.experimental import proxy_tensor

from torchlower.errors import UnsupportedError
from torchlower.frontends.pytorch.capture.locations import users_frame


@contextmanager
def admitting_nested_compiles() -> Iterator[None]:
    """`scan` has Dynamo trace its body on Dynamo's own fake tensors, and would mix in those of a tracer that it saw."""
    hidden: list[Any] = []
    thread, callbacks = threading.get_ident(), torch._dynamo.callback_handler

    def hide(_: Any) -> None:
        if threading.get_ident() == thread:
            hidden.append(proxy_tensor._CURRENT_MAKE_FX_TRACER)
            proxy_tensor._CURRENT_MAKE_FX_TRACER = None

    def restore(_: Any) -> None:
        if hidden and threading.get_ident() == thread:
            proxy_tensor._CURRENT_MAKE_FX_TRACER = hidden.pop()

    callbacks.register_start_callback(hide)
    callbacks.register_end_callback(restore)
    try:
        yield
    finally:
        callbacks.remove_start_callback(hide)
        callbacks.remove_end_callback(restore)


def record_users_lines() -> None:
    """An operator of the backward pass gets the line of the forward operator that it comes from."""
    tracer, outermost = proxy_tensor.get_proxy_mode().tracer, sys._getframe(1)
    create_node = tracer.create_node
    forward_lines: dict[int, str | None] = {}

    def located(*args: Any, **kwargs: Any) -> Any:
        node = create_node(*args, **kwargs)
        origin, line = torch._C._current_autograd_node(), users_frame(outermost)
        if origin is None:
            forward_lines.setdefault(torch.autograd._get_sequence_nr() - 1, line)
        else:
            _refuse_second_draw(node.target)
            line = line or forward_lines.get(origin._sequence_nr())
        node.stack_trace = line
        return node

    tracer.create_node = located


def _refuse_second_draw(target: Any) -> None:
    """A checkpoint rewinds PyTorch's generator to draw the same values again, and the trace does not see that."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()) and "attention" not in str(target)
    if is_random and any(
        f.f_globals.get("__name__") == "torch.utils.checkpoint" for f, _ in traceback.walk_stack(None)
    ):
        raise UnsupportedError(
            f"{target} would draw other values when a checkpoint recomputes it; turn checkpoints off"
        )
