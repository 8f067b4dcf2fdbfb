"""A model with its example inputs, however the command line named it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Case:
    """The leading arguments of `torchlower.lower`."""

    model: Any
    args: Any = ()
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    dynamic_shapes: Any = None


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Buffers keep their values, since checkpoints leave some out."""

    def emptied(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter:
        return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(emptied):
        yield
