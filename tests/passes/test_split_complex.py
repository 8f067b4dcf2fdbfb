import numpy as np
import pytest

from torchlower.diagnostics.conformance.primitive_cases import CASES, SIZES, STATIC, assert_same
from torchlower.errors import LoweringError
from torchlower.ir import DType, TensorType, ops
from torchlower.ir.builder import emit, trace
from torchlower.ir.interpreter import interpret
from torchlower.ir.verifier import verify
from torchlower.passes.split_complex import split_complex

COMPLEX_CASES = [case for case in CASES if any(argument.dtype.is_complex for argument in case.arguments)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", COMPLEX_CASES, ids=str)
def test_only_the_boundary_stays_complex(case, dynamic):
    graph = case.graph(dynamic)
    split = split_complex(graph)
    verify(split)
    for node in split.walk():
        if any(value.dtype.is_complex for value in (*node.operands, *node.results)):
            assert node.result in split.results if node.op == "complex" else node.operands[0] in split.arguments
    for symbols in SIZES if dynamic else [STATIC]:
        case.check(graph, case.inputs(symbols), interpret(split, case.inputs(symbols)))


@pytest.mark.parametrize("op", ["exp", "expm1", "log", "sqrt", "tanh"])
def test_branch_cuts_and_large_arguments(op):
    z = np.array([0, -4, complex(-4, -0.0), 1e-9j, -1e30 + 1j, -200 + 1j, 50 - 2j], np.complex64)
    graph = trace(lambda x: emit(op, x), [TensorType(z.shape, DType.C64)])
    assert_same(interpret(split_complex(graph), [z])[0], interpret(graph, [z])[0])


def test_an_order_is_refused():
    with pytest.raises(LoweringError, match="no order"):
        split_complex(trace(ops.reduce_max, [TensorType((3,), DType.C64)]))
