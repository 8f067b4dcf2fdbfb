"""GELU and the softmaxes, and their gradients."""

import math

from torchlower.ir import Value, ops
from torchlower.ir.composites.definition import composite

_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_gate(x: Value, approximate: str) -> Value:
    """The gate, from -1 to 1."""
    if approximate == "tanh":
        return ops.tanh(_TANH_SCALE * (x + _TANH_CUBIC * x * x * x))
    return ops.erf(x * math.sqrt(0.5))


@composite
def gelu(x: Value, *, approximate: str) -> Value:
    return 0.5 * x * (1 + _gelu_gate(x, approximate))


@composite
def gelu_backward(grad: Value, x: Value, *, approximate: str) -> Value:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = (1 - gate * gate) * _TANH_SCALE * (1 + 3 * _TANH_CUBIC * x * x)
    else:
        slope = _TANH_SCALE * ops.exp(-0.5 * x * x)
    return grad * 0.5 * (1 + gate + x * slope)


@composite
def softmax(x: Value, *, axis: int) -> Value:
    weights = ops.exp(x - ops.reduce_max(x, axis, keepdim=True))
    return weights / ops.reduce_sum(weights, axis, keepdim=True)


@composite
def log_softmax(x: Value, *, axis: int) -> Value:
    shifted = x - ops.reduce_max(x, axis, keepdim=True)
    return shifted - ops.log(ops.reduce_sum(ops.exp(shifted), axis, keepdim=True))


@composite
def softmax_backward(grad: Value, y: Value, *, axis: int) -> Value:
    return y * (grad - ops.reduce_sum(grad * y, axis, keepdim=True))


@composite
def log_softmax_backward(grad: Value, y: Value, *, axis: int) -> Value:
    return grad - ops.exp(y) * ops.reduce_sum(grad, axis, keepdim=True)
