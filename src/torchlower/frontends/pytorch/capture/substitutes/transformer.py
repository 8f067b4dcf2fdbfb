"""PyTorch's own Transformer modules, which take other paths under export than in eager."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.modules import transformer


def _is_causal(mask: torch.Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    """PyTorch reads the mask's values for a hint that only saves time."""
    return is_causal is True


def _drops_padding(
    encoder: Any, src: torch.Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Any:
    """The padding mask, if eager would hand the layers only the other positions, and give zeros for these."""
    first = encoder.layers[0]
    is_inference = not (torch.is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters())))
    is_allowed = torch.backends.mha.get_fastpath_enabled() and getattr(encoder, "use_nested_tensor", False)
    applies = is_allowed and is_inference and not first.training and src.ndim == 3 and mask is None
    return src_key_padding_mask if applies and not torch.is_autocast_enabled() else None


def _zero_padding(encoder: Any, stack: ExitStack) -> None:
    masks: list[Any] = []

    def note(_: Any, args: Any, kwargs: Any) -> None:
        masks[:] = [_drops_padding(encoder, *args, **kwargs)]

    def zero(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor | None:
        if not masks or (mask := masks.pop()) is None:
            return None
        padding = mask != 0
        if getattr(encoder, "mask_check", True):  # eager then keeps the padding unless all of it is at the end
            padding = padding & (padding[:, :-1] <= padding[:, 1:]).all()
        return output.masked_fill(padding[..., None], 0)

    stack.enter_context(encoder.register_forward_pre_hook(note, with_kwargs=True))
    stack.enter_context(encoder.layers[-1].register_forward_hook(zero))


@contextmanager
def transformers_as_in_eager(modules: Iterable[nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(transformer, "_detect_is_causal_mask", _is_causal))
        for module in modules:
            if type(module).forward is nn.TransformerEncoder.forward and module.layers:
                _zero_padding(module, stack)
        yield
