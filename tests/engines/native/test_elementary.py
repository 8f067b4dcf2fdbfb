"""The elementary functions and the narrow floats, over their whole ranges."""

import numpy as np
import pytest
import torch

from tests.engines.native.harness import build, call, on_cpus
from torchlower.ir import DType, TensorType, ops
from torchlower.ir.builder import emit, trace
from torchlower.ir.kernels import KERNELS
from torchlower.ir.types import integer_type
from torchlower.tensors import TORCH_DTYPES, to_array, to_tensor

MOST_ULP = 4
UNARY = ["exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "logistic", "erf"]
EDGES = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 88.72, 709.78, -103.9, -745.1, 1e-40]


def everywhere(dtype, seed):
    rng, bits = np.random.default_rng(seed), integer_type(dtype.bits)
    patterns = rng.integers(bits.lowest, bits.highest, 30_000, bits.numpy).view(dtype.numpy)
    moderate = [rng.uniform(-reach, reach, 10_000) for reach in (1, 5, 110, 750)] + [np.arange(2000) * np.pi / 2]
    edges = np.repeat(EDGES, len(EDGES)) if seed else np.tile(EDGES, len(EDGES))
    return np.concatenate([part.astype(dtype.numpy) for part in (edges, patterns, *moderate)])


@on_cpus("host", "x86-64")
@pytest.mark.parametrize("dtype", [DType.F32, DType.F64], ids=str)
@np.errstate(all="ignore")
def test_functions_are_within_a_few_ulp(dtype, cpu):
    inputs = everywhere(dtype, 0), everywhere(dtype, 1)
    arities = dict.fromkeys(UNARY, 1) | {"pow": 2, "atan2": 2}
    graph = trace(lambda *x: [emit(op, *x[:n]) for op, n in arities.items()], [TensorType(inputs[0].shape, dtype)] * 2)
    for (op, arity), actual in zip(arities.items(), call(build(graph, cpu), inputs), strict=True):
        exact = KERNELS[op](*(x.astype(np.longdouble if op != "erf" else float) for x in inputs[:arity]))
        rounded = exact.astype(dtype.numpy)
        is_special = ~np.isfinite(rounded) | (exact == 0)
        np.testing.assert_array_equal(actual[is_special], rounded[is_special], op)
        np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(rounded[exact == 0]), op)
        step = np.spacing(np.abs(rounded))
        if op == "logistic":  # as in eager, it is zero where the exponential in its denominator overflows
            step = np.where(rounded < dtype.finfo.smallest_normal, dtype.finfo.smallest_normal, step)
        assert (np.abs(actual - exact) / step)[~is_special].max() <= MOST_ULP, op


@on_cpus("host", "x86-64")
@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.is_float and dtype.bits < 32], ids=str)
@np.errstate(all="ignore")
def test_narrow_floats_convert_as_in_pytorch(dtype, cpu):
    codes = np.arange(2**dtype.bits).astype(f"uint{dtype.bits}").view(dtype.numpy)
    values = to_tensor(codes).float().numpy()
    ties = values[:-1] / 2 + values[1:] / 2
    wide = np.concatenate(
        [values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), everywhere(DType.F32, 0)]
    )
    types = [TensorType(codes.shape, dtype), TensorType(wide.shape, DType.F32)]
    graph = trace(lambda x, y: [ops.convert(x, DType.F32), ops.convert(y, dtype)], types)
    widened, narrowed = call(build(graph, cpu), [codes, wide])
    expected = to_array(torch.from_numpy(wide).to(TORCH_DTYPES[dtype])).astype(np.float32)
    for actual, wanted in ((widened, values), (narrowed.astype(np.float32), expected)):
        np.testing.assert_array_equal(actual, wanted)
        np.testing.assert_array_equal(np.signbit(actual[wanted == 0]), np.signbit(wanted[wanted == 0]))
