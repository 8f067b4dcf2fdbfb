"""What `quantize=` does to weights: each group gets the scale whose steps come nearest to it."""

import numpy as np
import torch

from torchlower.errors import LoweringError
from torchlower.frontends.pytorch.capture.recorder import outside_tracing
from torchlower.passes.pipeline import Pass, Pipeline
from torchlower.passes.quantized.weights import GROUP, quantize_weights
from torchlower.tensors import to_array, to_tensor

_BITS = {"int8": 8, "int4": 4}
_GROUPS_AT_ONCE = 4096  # so that they stay in the cache from one operation to the next
_PEAK_STEPS = (-8.0, -7.4, -8.6)  # at which a group's largest weight is tried


def check_quantize(quantize: object) -> None:
    if quantize not in (None, *_BITS):
        raise LoweringError(f"quantize must be 'int8', 'int4' or None, not {quantize!r}", "options")


def quantization_passes(quantize: str | None) -> Pipeline:
    return [Pass.of(quantize_weights, bits=_BITS[quantize], rounding=round_groups)] if quantize else []


def round_groups(weights: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The scales are bf16, which has the range of f32. The steps are chosen after a scale has been rounded."""
    with outside_tracing(), torch.device("cpu"):
        groups = to_tensor(weights).reshape(-1, GROUP)
        steps, scales = torch.empty(groups.shape, dtype=torch.int8), torch.empty(len(groups), 1, dtype=torch.bfloat16)
        for part, its_steps, its_scales in zip(
            *(x.split(_GROUPS_AT_ONCE) for x in (groups, steps, scales)), strict=True
        ):
            part = part.float()
            its_scales.copy_(part.abs().amax(1, keepdim=True) / 126.7 if bits == 8 else _best_scales(part))
            its_steps.copy_(_steps(part, its_scales.float(), *((-127, 127) if bits == 8 else (-8, 7))))
        if not scales.isfinite().all():
            return None
        return to_array(steps).reshape(weights.shape), to_array(scales).reshape(*weights.shape[:-1], -1)


def _steps(groups: torch.Tensor, scales: torch.Tensor, low: int, high: int) -> torch.Tensor:
    return (groups * scales.reciprocal().nan_to_num_(0, 0, 0)).round_().clamp_(low, high)


def _best_scales(groups: torch.Tensor) -> torch.Tensor:
    """Of a few roundings to 4 bits, takes the one that its least-squares scale fits best."""
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    peaks = torch.where(high < -low, low, high)
    scales, merits = peaks / _PEAK_STEPS[0], torch.zeros_like(peaks)
    for peak_step in _PEAK_STEPS:
        steps = _steps(groups, peaks / peak_step, -8, 7)
        overlap = (steps * groups).sum(1, keepdim=True)
        fitted = overlap / steps.square_().sum(1, keepdim=True)
        is_better = (merit := overlap * fitted) > merits
        scales, merits = torch.where(is_better, fitted, scales), torch.where(is_better, merit, merits)
    return scales
