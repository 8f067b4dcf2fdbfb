"""Activations and their gradients. Those missing here have a decomposition in PyTorch that serves."""

import math

from torchlower.frontends.pytorch.rules.registry import aten, pointwise, result_dtype, rule
from torchlower.ir import DType, Value, ops
from torchlower.ir.ops import Operand

_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


@pointwise(aten.relu)
def relu(x: Value) -> Value:
    return ops.maximum(x, 0)


@pointwise(aten.hardtanh)
def hardtanh(x: Value, low: Operand, high: Operand) -> Value:
    return ops.clamp(x, ops.convert(low, x.dtype), ops.convert(high, x.dtype))


@pointwise(aten.relu6)
def relu6(x: Value) -> Value:
    return ops.clamp(x, 0, 6)


@pointwise(aten.hardsigmoid)
def hardsigmoid(x: Value) -> Value:
    return relu6(x + 3) / 6


@pointwise(aten.hardswish)
def hardswish(x: Value) -> Value:
    return x * relu6(x + 3) / 6


@pointwise(aten.leaky_relu)
def leaky_relu(x: Value, slope: Operand) -> Value:
    return ops.where(x > 0, x, x * slope)


@pointwise(aten.elu)
def elu(x: Value, alpha: Operand, scale: Operand, input_scale: Operand) -> Value:
    return ops.where(x < 0, ops.expm1(x * input_scale) * alpha, x) * scale


@pointwise(aten.softplus)
def softplus(x: Value, beta: Operand, threshold: Operand) -> Value:
    return ops.where(x * beta > threshold, x, ops.log1p(ops.exp(x * beta)) / beta)


@pointwise(aten.threshold_backward)
def threshold_backward(grad: Value, x: Value, threshold: Operand) -> Value:
    return ops.where(x <= threshold, 0, grad)


@pointwise(aten.softshrink)
def softshrink(x: Value, threshold: Operand) -> Value:
    return ops.where(abs(x) <= threshold, 0, x - ops.copy_sign(ops.convert(threshold, x.dtype), x))


@pointwise(aten.hardshrink_backward, aten.softshrink_backward)
def shrink_backward(grad: Value, x: Value, threshold: Operand) -> Value:
    return ops.where(abs(x) <= threshold, 0, grad)


@pointwise(aten.sigmoid_backward)
def sigmoid_backward(grad: Value, y: Value) -> Value:
    return grad * ops.conjugate(y * (1 - y))


@pointwise(aten.tanh_backward)
def tanh_backward(grad: Value, y: Value) -> Value:
    return grad * ops.conjugate(1 - y * y)


@pointwise(aten.silu)
def silu(x: Value) -> Value:
    return x * ops.logistic(x)


@pointwise(aten.silu_backward)
def silu_backward(grad: Value, x: Value) -> Value:
    s = ops.logistic(x)
    return grad * s * (1 + x * (1 - s))


@pointwise(aten.mish_backward)
def mish_backward(grad: Value, x: Value) -> Value:
    t = ops.tanh(ops.log1p(ops.exp(x)))
    return grad * (t + x * ops.logistic(x) * (1 - t * t))


def _gelu_gate(x: Value, approximate: str) -> Value:
    """The gate, from -1 to 1."""
    if approximate == "tanh":
        return ops.tanh(_TANH_SCALE * (x + _TANH_CUBIC * x * x * x))
    return ops.erf(x * math.sqrt(0.5))


@pointwise(aten.gelu)
def gelu(x: Value, *, approximate: str) -> Value:
    return ops.composite("gelu", lambda x: 0.5 * x * (1 + _gelu_gate(x, approximate)), [x], approximate=approximate)


@pointwise(aten.gelu_backward)
def gelu_backward(grad: Value, x: Value, *, approximate: str) -> Value:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = (1 - gate * gate) * _TANH_SCALE * (1 + 3 * _TANH_CUBIC * x * x)
    else:
        slope = _TANH_SCALE * ops.exp(-0.5 * x * x)
    return grad * 0.5 * (1 + gate + x * slope)


def _softmax_input(x: Value) -> Value:
    return ops.convert(ops.convert(x, result_dtype()), result_dtype().compute)


def _softmax(x: Value, axis: int) -> Value:
    def expansion(x: Value) -> Value:
        weights = ops.exp(x - ops.reduce_max(x, axis, keepdim=True))
        return weights / ops.reduce_sum(weights, axis, keepdim=True)

    return ops.composite("softmax", expansion, [x], axis=axis % max(x.rank, 1))


@rule(aten._softmax, aten.softmax.int, widen=True)
def softmax(x: Value, dim: int, _: DType | bool | None) -> Value:
    return _softmax(_softmax_input(x), dim)


@rule(aten._safe_softmax, widen=True)
def safe_softmax(x: Value, dim: int, _: DType | None) -> Value:
    x = _softmax_input(x)
    return ops.where(ops.eq(ops.reduce_max(x, dim, keepdim=True), -math.inf), 0, _softmax(x, dim))


@rule(aten._log_softmax, aten.log_softmax.int, widen=True)
def log_softmax(x: Value, dim: int, _: DType | bool | None) -> Value:
    def expansion(x: Value) -> Value:
        shifted = x - ops.reduce_max(x, dim, keepdim=True)
        return shifted - ops.log(ops.reduce_sum(ops.exp(shifted), dim, keepdim=True))

    return ops.composite("log_softmax", expansion, [_softmax_input(x)], axis=dim % max(x.rank, 1))


@rule(aten._softmax_backward_data, widen=True)
def softmax_backward(grad: Value, y: Value, dim: int, _: DType) -> Value:
    return y * (grad - ops.reduce_sum(grad * y, dim, keepdim=True))


@rule(aten._log_softmax_backward_data, widen=True)
def log_softmax_backward(grad: Value, y: Value, dim: int, _: DType) -> Value:
    return grad - ops.exp(y) * ops.reduce_sum(grad, dim, keepdim=True)
