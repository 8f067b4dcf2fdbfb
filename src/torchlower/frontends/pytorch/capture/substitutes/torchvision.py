"""The Python of torchvision's detection models, where it branches on how many boxes there are."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._library.fake_impl import FakeImplCtx

from torchlower.frontends.pytorch.capture.detection import NMS, threshold_below

_MOST_SHIFTED = 1000  # up to this many boxes, torchvision keeps the classes apart by shifting each one's coordinates


def _batched_nms(boxes: torch.Tensor, scores: torch.Tensor, idxs: torch.Tensor, iou_threshold: float) -> torch.Tensor:
    """Shifting rounds the coordinates, so it is done for just the counts for which eager does it."""
    count = boxes.shape[0]
    largest = torch.cat([boxes.flatten(), boxes.new_full((1,), -torch.inf)]).max()
    shifted = boxes + (idxs.to(boxes) * (largest + 1))[:, None]
    threshold = iou_threshold if boxes.dtype is torch.float64 else threshold_below(iou_threshold)
    shifts = idxs.new_full((), count, dtype=torch.int64) <= _MOST_SHIFTED
    boxes, labels = torch.where(shifts, shifted, boxes), idxs.masked_fill(shifts, 0)
    bound = boxes.new_full((), threshold, dtype=torch.promote_types(boxes.dtype, torch.float32))
    return NMS(boxes[None], scores[None, None], bound, None, None, labels[None])[:, 2]


def _forwarded(boxes: Any, scores: Any, idxs: Any, iou_threshold: Any) -> Any:
    """Its code runs in place of torchvision's, so it reaches callers that have imported that function by name."""
    return _batched_nms(boxes, scores, idxs, iou_threshold)


def _any_count(context: FakeImplCtx, *, min: int = 0, max: int | None = None) -> torch.SymInt:
    """The fake kernel of `nms` takes this function's default, which promises that at least two boxes are left."""
    return context.new_dynamic_size(min=min, max=max)


def _length(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, torch.Tensor) else len(sized)


def _decode(coder: Any, rel_codes: torch.Tensor, boxes: Sequence[torch.Tensor]) -> torch.Tensor:
    references = torch.cat(list(boxes))
    decoded = coder.decode_single(rel_codes.flatten(1), references)
    return decoded.unflatten(1, (decoded.shape[1] // 4, 4))


@contextmanager
def _replaced_code(function: Any, replacement: Any) -> Iterator[None]:
    original, function.__code__ = function.__code__, replacement.__code__
    try:
        yield
    finally:
        function.__code__ = original


@contextmanager
def detection_without_branches() -> Iterator[None]:
    with ExitStack() as stack:
        if boxes := sys.modules.get("torchvision.ops.boxes"):
            stack.enter_context(mock.patch.object(boxes, "_batched_nms", _batched_nms, create=True))
            stack.enter_context(mock.patch.object(FakeImplCtx, "create_unbacked_symint", _any_count))
            stack.enter_context(_replaced_code(boxes.batched_nms, _forwarded))
        if poolers := sys.modules.get("torchvision.ops.poolers"):
            stack.enter_context(mock.patch.object(poolers, "len", _length, create=True))
        if coding := sys.modules.get("torchvision.models.detection._utils"):
            stack.enter_context(mock.patch.object(coding.BoxCoder, "decode", _decode))
        yield
