"""Tracing programs whose tensors are on a GPU."""

import contextlib
from collections.abc import Iterable
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel


def without_gpu_kernels(examples: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """Autograd would record one of CUDA's fused attention kernels, whose saved values only its own backward reads."""
    on_gpu = any(getattr(example, "is_cuda", False) for example in examples)
    return sdpa_kernel(SDPBackend.MATH) if on_gpu else contextlib.nullcontext()
