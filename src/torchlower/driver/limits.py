"""How much may be written into a module's text."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.export import ExportedProgram

from torchlower.errors import LoweringError
from torchlower.frontends.pytorch.capture.graphs import walk
from torchlower.frontends.pytorch.capture.program import Program
from torchlower.frontends.pytorch.capture.recorder import TRACING_LOCK

INLINE_LIMIT = 2 << 30  # bytes of weights; their text is twice as long

_REMEDY = (
    "give weights='external' to torchlower.lower (--weights external to the command), which makes them arguments "
    "and saves them beside the text; see docs/saved-modules.md"
)


def check_model(model: Any) -> None:
    """Refuses, before the time that a trace takes, a model whose parameters cannot be inlined."""
    owner = getattr(model, "__self__", model)
    if isinstance(owner, torch.nn.Module | ExportedProgram):
        with TRACING_LOCK:
            parameters = list(owner.parameters())
        if any(parameter.is_meta for parameter in parameters):
            raise LoweringError(f"the model is on the meta device, and has no weights to inline; {_REMEDY}", "options")
        _check(parameters)


def check_program(program: Program) -> None:
    """Also counts the buffers, and the tensors that a function closes over."""
    _check(constant for node in walk(program.graph) if isinstance(constant := node.meta.get("attribute"), torch.Tensor))


def _check(tensors: Iterable[torch.Tensor]) -> None:
    size = sum({id(tensor): tensor.numel() * tensor.element_size() for tensor in tensors}.values())
    if size > INLINE_LIMIT:
        amounts = f"{size / 2**30:.1f} GiB of weights are more than the {INLINE_LIMIT / 2**30:g} GiB"
        raise LoweringError(f"{amounts} that can be inlined; {_REMEDY}", "options")
