"""The Linalg target on IREE, against the interpreter."""

import re
import subprocess
import sys

import numpy as np
import pytest

from torchlower.diagnostics.conformance.primitive_cases import (
    CASES,
    EMPTY_SIZES,
    F32,
    F64,
    I64,
    SIZES,
    STATIC,
    Case,
    Input,
    M,
    N,
    between,
    given,
)
from torchlower.engines.engine import Code
from torchlower.engines.iree import compiling
from torchlower.engines.iree.runtime import Runtime
from torchlower.errors import ArgumentError
from torchlower.ir import DType, TensorType, ops
from torchlower.ir.builder import emit, trace
from torchlower.ir.primitives import TYPE_RULES
from torchlower.ir.sizes import SizeSymbol
from torchlower.ir.verifier import verify
from torchlower.options import CompileOptions
from torchlower.targets.target import get_target
from torchlower.tensors import to_array, to_tensor

UPSTREAM = {"linalg", "tensor", "arith", "math", "scf", "cf", "complex", "func"}
# One static or dynamic variant of each family of cases is in the default suite, in its most telling types.
QUICK = re.compile(
    r"(float_arithmetic_f32|float_functions_f(32|64)|integer_arithmetic_(u8|i64)|logic|conversions|eight_bit_floats"
    r"|windows_u8|contractions_i8|convolutions_f32|control_flow)-static"
    r"|(\w+_f32|sorts_bool|sources_and_broadcasts|dynamic_windows|control_flow|composites|data_dependent_sizes)-dynamic"
)


def variants():
    for case in CASES:
        for dynamic in (False, True)[: 1 + case.can_be_dynamic]:
            name = f"{case}-{'dynamic' if dynamic else 'static'}"
            yield pytest.param(case, dynamic, id=name, marks=() if QUICK.fullmatch(name) else pytest.mark.slow)


def text_of(graph, **options):
    legal = get_target("linalg").legalize(graph, CompileOptions(**options))
    verify(legal)
    return str(get_target("linalg").write({"main": legal}, CompileOptions(**options)))


def on_iree(graph):
    """Compiles once, with the flags that the docs give to users of `iree-compile`."""
    host = ["--iree-hal-target-backends=llvm-cpu", "--iree-llvmcpu-target-cpu=host"]
    exact = ["--iree-input-demote-f64-to-f32=false", "--iree-opt-strip-assertions=false"]
    code = Code(*([value.type for value in values] for values in (graph.arguments, graph.results)), text_of(graph))
    executable = Runtime("local-task").load(compiling._compile(code.text, [*host, *exact]), code)
    return lambda *arrays: [to_array(result) for result in executable([to_tensor(array) for array in arrays])]


def check(case, dynamic):
    graph = case.graph(dynamic)
    run = on_iree(graph)
    for symbols in SIZES + EMPTY_SIZES * case.empty_ok if dynamic else [STATIC]:
        case.check(graph, case.inputs(symbols), run(*(inputs := case.inputs(symbols))))
        assert [x.tobytes() for x in inputs] == [x.tobytes() for x in case.inputs(symbols)], "an argument was written"


@pytest.mark.parametrize(("case", "dynamic"), list(variants()))
def test_primitives(case, dynamic):
    check(case, dynamic)


def test_the_cases_use_every_primitive_that_can_run():
    assert {node.op for case in CASES for node in case.graph(True).walk()} == set(TYPE_RULES) - {"custom_call"}


def test_torch_mlir_parses_the_text_and_finds_only_upstream_dialects():
    graphs = [case.graph(dynamic) for case in CASES for dynamic in (False, True)[: 1 + case.can_be_dynamic]]
    script = (
        "import sys; from torch_mlir import ir\n"
        "with ir.Context():\n"
        "    for text in sys.stdin.read().split('\\0'):\n"
        "        print(ir.Module.parse(text).operation.get_asm(print_generic_op_form=True))"
    )
    texts = "\0".join(map(text_of, graphs))
    parsed = subprocess.run([sys.executable, "-c", script], input=texts, capture_output=True, text=True)
    assert parsed.returncode == 0, parsed.stderr[-2000:]
    assert set(re.findall(r'"(\w+)\.[\w.]+"\(', parsed.stdout)) == UPSTREAM | {"builtin"}


def test_named_operations():
    def function(x, w, m):
        convolved = [ops.conv(x, w[:, : 4 // groups], (1, 1), [(1, 1)] * 2, groups=groups) for groups in (1, 2, 4)]
        products = [ops.dot_general(x, m, ([3], [1])), x @ ops.transpose(x, (0, 1, 3, 2))]
        return [*convolved, *products, ops.window(x, "max", (2, 2), (2, 2)), ops.transpose(m, (1, 0))]

    text = text_of(trace(function, [TensorType(shape, F32) for shape in [(2, 4, 8, 8), (4, 4, 3, 3), (5, 8)]]))
    convolutions = {"conv_2d_nchw_fchw", "conv_2d_ngchw_gfchw", "depthwise_conv_2d_nchw_chw"}
    others = {"matmul", "batch_matmul", "pooling_nchw_max", "transpose", "fill"}
    assert set(re.findall(r"linalg\.(\w+)", text)) == convolutions | others


def test_a_chain_with_broadcasts_and_constants_is_one_loop_nest():
    graph = trace(lambda x, b: ops.maximum(x * 2 + b, 0), [TensorType((N, 4), F32), TensorType((4,), F32)])
    assert re.findall(r"linalg\.(\w+)", text_of(graph)) == ["generic", "yield"]


def test_the_text_stops_growing_with_the_tensors():
    def function(x, i):
        return [*ops.sort(x), ops.scan(x, "add", 0), ops.scatter(x, [i], x, "add")]

    graphs = (trace(function, [TensorType((n,), F32), TensorType((n,), I64)]) for n in (10**6, 10**7, 10**9))
    unrolled, large, huge = (text_of(graph).count("\n") for graph in graphs)
    assert large == huge < unrolled < 3000


def test_size_assertions_name_the_dimension():
    batch = SizeSymbol("batch", 1, 8)
    graph = trace(lambda x, y: x + y[::2], [TensorType((batch,), F32), TensorType((2 * batch,), F32)])
    run = on_iree(graph)
    np.testing.assert_equal(run(np.ones(3, "f"), np.arange(6, dtype="f"))[0], [1, 3, 5])
    with pytest.raises(ArgumentError, match=r"dimension 0 of argument 1 must be 2\*batch"):
        run(np.ones(3, "f"), np.ones(5, "f"))
    with pytest.raises(ArgumentError, match="batch is above its range"):
        run(np.ones(9, "f"), np.ones(18, "f"))
    assert "cf.assert" not in text_of(graph, assertions=False)


def test_an_assertion_on_data_keeps_its_message():
    message = 'needs "x" > 0; always'
    run = on_iree(trace(lambda x: [ops.check(x > 0, message), x + 1][1], [TensorType((), F32)]))
    with pytest.raises(ArgumentError) as raised:
        run(np.array(-1, "f"))
    assert str(raised.value) == message
    assert run(np.array(1, "f"))[0] == 2


def test_kept_composites_and_custom_calls_are_calls():
    def function(x):
        kept = ops.composite("aten.gelu", lambda y: y * 2, [x], kept=True, approximate="none")
        calls = [ops.custom_call("my op", [y], [y.type])[0] for y in (x, kept, x[:1])]
        return [*calls, ops.composite("softmax", lambda y: y + 1, [x])]

    text = text_of(trace(function, [TensorType((3,), F32)]))
    assert re.findall(r"func\.func private @([^(]+)", text) == ["aten.gelu", '"my op"', '"my op_1"']
    assert text.count("func.call") == 4
    assert 'approximate = "none"' in text


def large_angles(single, double):
    return [emit(op, x) for op in ("sin", "cos") for x in (single, double)]


def gathers_from_strided_views(x, i):
    return [ops.take(x[..., 0], 1, i), ops.gather(ops.convert(x[0, :, 0], F64), [i]), ops.reverse(x[0, :, 1], [0])]


def interior_padding_padded_again(x, _):
    return ops.pad_axis(ops.pad_axis(x, 2, 1, 1, 3, interior=1), 0, 1, 1, 3)


def loops_that_share_and_drop_values(x, i):
    def loop(step, *initial):
        counted = [ops.constant(0), *initial]
        return ops.while_loop(lambda n, *_: n < i[0], lambda n, *carried: [n + 1, *step(*carried)], counted)[1:]

    dropped = loop(lambda a, b, c: [a + 1, a + b, b + c], x, x, x)[2]
    updated = loop(lambda y: [ops.dynamic_update(y, y[:1] * 2, [1, 0, 0])], x)
    return [dropped, *updated, *loop(lambda a, b: [b, a + b], x, ops.zeros_like(x))]


def constants_that_meet_computed_tensors(x, i):
    row = x[0, 0]
    table = ops.constant(np.arange(6, dtype="f"))
    computed = [row, row, row > 0, ops.convert(row, DType.BF16), i]
    fixed = [table, ops.full((6,), 1, F32), *(ops.zeros_like(y) for y in computed[2:4]), ops.iota((6,), 0)]
    chosen = [y for bar in (0, 9) for y in ops.cond(i[0] > bar, lambda: computed, lambda: fixed)]
    shifted = ops.repeat(2, lambda _, a, b, c: [a + b + c, c, table * 2], [table, row, row])
    called = ops.composite("doubled", lambda y: ops.repeat(3, lambda _, z: [z * 2 + row], [y]), [table], kept=True)
    return [*chosen, *shifted, *called]


_ANGLES = [1000.3, -1e4, 355, 1e9, 6381956970095103 * 2.0**20, 3e38]
_BOX = (Input(F32, (N + 1, M + 1, 6), between(-9, 9)), Input(I64, (6,), between(2, 4)))
IREE_TRAPS = [
    (Case("large_angles", large_angles, (given(_ANGLES, F32), given([*_ANGLES, 1e300], F64))), False),
    (
        Case("long_sum", ops.reduce_sum, (Input(F32, (1 << 22,), lambda *_: np.full(1 << 22, 0.1, "f")),), slack=40),
        False,
    ),
    (Case("strided_gather", gathers_from_strided_views, _BOX), False),
    (Case("interior_padding", interior_padding_padded_again, _BOX), False),
    (Case("shared_loops", loops_that_share_and_drop_values, _BOX), False),
    (Case("shared_loops", loops_that_share_and_drop_values, _BOX), True),
    (Case("passed_constants", constants_that_meet_computed_tensors, _BOX), False),
]


@pytest.mark.parametrize(("case", "dynamic"), IREE_TRAPS, ids=str)
def test_what_the_plainest_form_gets_wrong_on_iree(case, dynamic):
    check(case, dynamic)
