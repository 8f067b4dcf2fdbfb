"""Every primitive on the reference model, against the interpreter."""

import numpy as np
import pytest

from tests.targets.tosa.harness import run
from torchlower.diagnostics.conformance.primitive_cases import CASES, EMPTY_SIZES, STATIC, assert_same
from torchlower.errors import LoweringError
from torchlower.ir import DType
from torchlower.ir.interpreter import interpret
from torchlower.passes.specialize import specialize

REFUSED = {
    "integer_arithmetic_u64": "uint64",
    "wide_conversions": "uint64",
    "data_dependent_sizes": "depends on the data",
}
LOWERED = [case for case in CASES if case.name not in REFUSED]


def inputs_that_fit(case, symbols):
    """Full-range i64 inputs are errors on TOSA. These are small enough that products of 90 of them fit too."""
    inputs = [x.astype(np.float32).astype(x.dtype) if x.dtype == np.float64 else x for x in case.inputs(symbols)]
    wide = [array.dtype == np.int64 and array.size and np.abs(array / 2).max() > 2**30 for array in inputs]
    small = np.array([1, -1] * 6 + [2, -3, 0])
    return [small[array % small.size] if is_wide else array for array, is_wide in zip(inputs, wide, strict=True)]


def check(case, graph, inputs, engine="tosa"):
    results = run(graph, inputs, engine, narrow_f64=True)
    if not any(x.dtype.real is DType.F64 for x in graph.results):
        return case.check(graph, inputs, results)
    for actual, expected in zip(results, interpret(graph, inputs), strict=True):
        narrow = {"float64": np.float32, "complex128": np.complex64}.get(expected.dtype.name, expected.dtype)
        with np.errstate(over="ignore"):
            assert_same(actual.astype(narrow), expected.astype(narrow), case.slack)


@pytest.mark.parametrize("case", LOWERED, ids=str)
def test_primitives(case):
    check(case, case.graph(), inputs_that_fit(case, STATIC))


@pytest.mark.parametrize("symbols", EMPTY_SIZES, ids=str)
@pytest.mark.parametrize("case", [case for case in LOWERED if case.empty_ok and case.name != "reductions_i64"], ids=str)
def test_empty_tensors(case, symbols):
    check(case, specialize(case.graph(dynamic=True), symbols), inputs_that_fit(case, symbols))


@pytest.mark.parametrize("case", [case for case in CASES if case.name in REFUSED], ids=str)
def test_refusals(case):
    with pytest.raises(LoweringError, match=REFUSED[case.name]):
        run(case.graph(), case.inputs(), narrow_f64=True)


def test_the_max_of_no_longs_does_not_fit():
    (case,) = (case for case in CASES if case.name == "reductions_i64")
    with pytest.raises(LoweringError, match="-9223372036854775808 does not fit"):
        run(specialize(case.graph(dynamic=True), EMPTY_SIZES[0]), case.inputs(EMPTY_SIZES[0]))


IREE_FAULTS = dict.fromkeys(["complex_structure", "movement_c64"], "IREE fails to translate its own output to LLVM")


def on_iree(case):
    reason = IREE_FAULTS.get(case.name)
    return pytest.param(case, marks=[pytest.mark.xfail(reason=reason)] if reason else [])


@pytest.mark.slow
@pytest.mark.parametrize("case", [on_iree(case) for case in LOWERED], ids=str)
def test_primitives_on_iree(case):
    check(case, case.graph(), inputs_that_fit(case, STATIC), "iree")
