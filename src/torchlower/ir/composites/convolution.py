"""The gradient of a convolution's kernel."""

from collections.abc import Sequence

from torchlower.ir import Shape, Value, ops
from torchlower.ir.composites.definition import composite

Ints = Sequence[int]


@composite
def conv_kernel_gradient(
    grad: Value, x: Value, *, shape: Shape, strides: Ints, padding: Ints, dilations: Ints, groups: int
) -> Value:
    """A convolution in which the batch is summed over, and the gradient is the kernel. `shape` is the result's."""
    images = ops.flatten(ops.swap_axes(ops.unflatten(x, 1, (groups, shape[1])), 0, 2), 1, 2)
    axes = zip(x.shape[2:], grad.shape[2:], shape[2:], strides, padding, dilations, strict=True)
    margins = [(p, (k - 1) * d + (count - 1) * s + 1 - size - p) for size, count, k, s, p, d in axes]
    result = ops.conv(images, ops.swap_axes(grad, 0, 1), dilations, margins, strides, groups=groups)
    return ops.assume_shape(ops.swap_axes(result, 0, 1), shape)
