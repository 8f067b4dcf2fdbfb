"""Eager kernels for our own operators, so that a graph which holds them can still be run call by call."""

from collections.abc import Callable
from typing import Any

import torch

from torchlower.frontends.pytorch.capture.detection import DEFORM_CONV, NMS, ROI_ALIGN, ROI_POOL
from torchlower.frontends.pytorch.rules.detection.deformable import deform_conv
from torchlower.frontends.pytorch.rules.detection.regions import align_regions, pool_regions
from torchlower.frontends.pytorch.rules.detection.suppression import select_boxes
from torchlower.ir import Value, ops
from torchlower.ir.builder import trace
from torchlower.ir.interpreter import interpret
from torchlower.tensors import to_array, to_tensor


def _interpreted(formula: Callable[..., Value]) -> Callable[..., torch.Tensor]:
    def widened(argument: Any) -> Any:
        if not isinstance(argument, torch.Tensor):
            return argument
        value = ops.constant(to_array(argument))
        return ops.convert(value, value.dtype.compute)

    def kernel(*args: Any) -> torch.Tensor:
        result = to_tensor(interpret(trace(lambda: formula(*map(widened, args)), []), [])[0])
        return result.to(args[0].dtype) if result.is_floating_point() else result

    return kernel


_FORMULAS: dict[Any, Any] = {
    NMS: select_boxes,
    ROI_ALIGN: align_regions,
    ROI_POOL: pool_regions,
    DEFORM_CONV: deform_conv,
}
for _operator, _formula in _FORMULAS.items():
    torch.library.register_kernel(_operator, "cpu", _interpreted(_formula))
