"""Lets a trace hold the grouped products of a mixture of experts in every type that eager takes.

PyTorch's fake kernel for `_grouped_mm` takes only `bfloat16`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import DispatchKey

_LIBRARY = torch.library.Library("torchlower", "FRAGMENT")
_LIBRARY.define("grouped_mm(Tensor a, Tensor b, Tensor ends) -> Tensor")
GROUPED_MM = torch.ops.torchlower.grouped_mm.default  # what the libraries' own operators for this decompose to


def _result(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor | None) -> torch.Tensor:
    if a.dtype != b.dtype or not {a.ndim, b.ndim} <= {2, 3} or (ends is None) != (a.ndim == b.ndim == 3):
        raise ValueError("a grouped product takes two operands of one type, with offsets unless both have 3 axes")
    counts = [x.shape[0] for x in (a, b) if x.ndim == 3] + ([] if ends is None else [ends.shape[0]])
    if counts[0] != counts[-1]:
        raise ValueError(f"the operands of a grouped product have {counts[0]} and {counts[-1]} groups")
    return a.new_empty([*counts[: a.ndim == b.ndim], a.shape[-2], b.shape[-1]])


torch.library.register_fake("torchlower::grouped_mm", _result, lib=_LIBRARY)


@contextmanager
def grouped_products_in_any_float() -> Iterator[None]:
    operator = torch.ops.aten._grouped_mm.default
    original = operator.py_kernels[DispatchKey.Meta]

    def fake(a: torch.Tensor, b: torch.Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
        if a.dtype in (torch.float32, torch.float16) and bias is None and out_dtype in (None, a.dtype):
            return _result(a, b, offs)
        return original(a, b, offs, bias, out_dtype)

    operator.py_kernels[DispatchKey.Meta] = fake
    operator._dispatch_cache.clear()
    try:
        yield
    finally:
        operator.py_kernels[DispatchKey.Meta] = original
        operator._dispatch_cache.clear()
