"""Small ONNX models from their text form, and ONNX Runtime as their judge."""

import numpy as np
import onnx
import onnx.parser
import torch

import torchlower
from tests.helpers import assert_matches
from torchlower.frontends.onnx.reference import Reference

SUMS = "its layers sum terms of both signs"


def model(graph, opset=21, **weights):
    parsed = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>\n{graph}'
    )
    parsed.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return parsed


def expected(proto, *args):
    return Reference(proto)(**{each.name: x for each, x in zip(proto.graph.input, args, strict=True)})


def assert_agrees(proto, *calls, **options):
    compiled = torchlower.compile(proto, **options)
    for args in calls:
        assert_matches(compiled(*args), expected(proto, *args), cancels=SUMS)
    return compiled


def classifier():
    return model(
        """net (float[batch, 3, 6, 6] image) => (float[batch, 4] scores) {
            a = Conv<pads = [1, 1, 1, 1]>(image, kernel)
            b = Relu(a)
            c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
            shape = Shape<end = 1>(c)
            rest = Constant<value = int64[1] {-1}>()
            flat = Concat<axis = 0>(shape, rest)
            d = Reshape(c, flat)
            e = Gemm<transB = 1, alpha = 0.5>(d, weight)
            scores = Softmax(e)
        }""",
        kernel=torch.randn(2, 3, 3, 3),
        weight=torch.randn(4, 18),
    )


def halving():
    """A loop and a branch whose paths depend on the data."""
    return model(
        """net (float[n] x) => (float[n] y, int64 rounds) {
            one = Constant<value = float {1}>()
            first = Constant<value = int64 {0}>()
            most = Constant<value = int64 {50}>()
            yes = Constant<value = bool {1}>()
            small, rounds = Loop(most, yes, x, first) <body = step (int64 i, bool go, float[n] v, int64 k)
                    => (bool again, float[n] half, int64 next) {
                two = Constant<value = float {2}>()
                half = Div(v, two)
                largest = ReduceMax<keepdims = 0>(half)
                again = Greater(largest, one)
                unit = Constant<value = int64 {1}>()
                next = Add(k, unit)
            }>
            total = ReduceSum<keepdims = 0>(small)
            is_large = Greater(total, one)
            y = If(is_large) <
                then_branch = a () => (float[n] r) { r = Neg(small) },
                else_branch = b () => (float[n] s) { s = local.twice(small) }
            >
        }
        <domain: "local", opset_import: ["": 21]>
        twice (v) => (w) { w = Add(v, v) }"""
    )
