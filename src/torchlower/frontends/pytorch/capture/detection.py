"""The operators of detection models, in forms that cover both torchvision's and ONNX's and need neither package."""

import numpy as np
import torch

_LIBRARY = torch.library.Library("torchlower", "FRAGMENT")
_LIBRARY.define(
    "nms(Tensor boxes, Tensor scores, Tensor iou_threshold, Tensor? eligible=None, Tensor? limit=None, "
    "Tensor? labels=None) -> Tensor"
)
_LIBRARY.define(
    "roi_align(Tensor x, Tensor boxes, Tensor images, float scale, int[] bins, int samples, bool aligned, "
    "str mode='avg') -> Tensor"
)
_LIBRARY.define("roi_pool(Tensor x, Tensor rois, float scale, int[] bins) -> Tensor")
_LIBRARY.define(
    "deform_conv(Tensor x, Tensor weight, Tensor offset, Tensor? mask, Tensor? bias, int[] strides, int[] padding, "
    "int[] dilations, int groups, int offset_groups) -> Tensor"
)

NMS = torch.ops.torchlower.nms.default
ROI_ALIGN = torch.ops.torchlower.roi_align.default
ROI_POOL = torch.ops.torchlower.roi_pool.default
DEFORM_CONV = torch.ops.torchlower.deform_conv.default


def threshold_below(threshold: float) -> float:
    """torchvision compares an overlap in `float64`, so in `float32` its threshold is the nearest that is no greater."""
    rounded = np.float32(threshold)
    return float(np.nextafter(rounded, np.float32(-np.inf)) if float(rounded) > threshold else rounded)


def _expect(holds: bool, message: str) -> None:
    if not holds:
        raise ValueError(message)


@torch.library.register_fake(NMS, lib=_LIBRARY)
def _selected(boxes: torch.Tensor, scores: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
    _expect(boxes.ndim == scores.ndim == 3, "boxes and scores must have 3 axes")
    _expect(boxes.shape[2] == 4, "a box must have 4 coordinates")
    return boxes.new_empty((torch.library.get_ctx().new_dynamic_size(), 3), dtype=torch.int64)


def _pooled(x: torch.Tensor, boxes: torch.Tensor, columns: int, bins: list[int]) -> torch.Tensor:
    _expect(x.ndim == 4, "the input must have 4 axes")
    _expect(boxes.ndim == 2 and boxes.shape[1] == columns, f"the regions must be a matrix of {columns} columns")
    _expect(len(bins) == 2 and min(bins) > 0, "the output's height and width must be positive")
    return x.new_empty((boxes.shape[0], x.shape[1], *bins))


@torch.library.register_fake(ROI_ALIGN, lib=_LIBRARY)
def _aligned(x: torch.Tensor, boxes: torch.Tensor, _: object, __: float, bins: list[int], *___: object) -> torch.Tensor:
    return _pooled(x, boxes, 4, bins)


@torch.library.register_fake(ROI_POOL, lib=_LIBRARY)
def _largest(x: torch.Tensor, rois: torch.Tensor, _: float, bins: list[int]) -> torch.Tensor:
    return _pooled(x, rois, 5, bins)


@torch.library.register_fake(DEFORM_CONV, lib=_LIBRARY)
def _convolved(x: torch.Tensor, weight: torch.Tensor, offset: torch.Tensor, *_: object) -> torch.Tensor:
    _expect(x.ndim == weight.ndim == offset.ndim > 2, "the input, the weight and the offsets must have equal ranks")
    return x.new_empty((x.shape[0], weight.shape[0], *offset.shape[2:]))
