"""Operations that mean what their expansion in primitives means, and that a target or an engine may take whole."""

from torchlower.ir.composites import (  # noqa: F401  (they fill the table)
    activations,
    attention,
    convolution,
    fourier,
    grouped_products,
    normalization,
    pooling,
    quantization,
    random,
    resize,
    sorting,
)
from torchlower.ir.composites.definition import COMPOSITES, is_composite

__all__ = ["COMPOSITES", "is_composite"]
