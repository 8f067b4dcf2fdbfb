"""Small IR graphs that between them use every primitive, for each target to run against the interpreter.

A case has many results, so that few compiles are needed. `case.graph()` is static, at the sizes `STATIC`, and takes
`case.inputs()`. `case.graph(dynamic=True)` takes `case.inputs(sizes)` for any of `SIZES`.
"""

import itertools
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchlower.ir import DType, Graph, Shape, TensorType, Value, ops, sizes
from torchlower.ir.builder import emit, trace
from torchlower.ir.interpreter import interpret
from torchlower.ir.sizes import SizeSymbol

Fill = Callable[[np.random.Generator, tuple[int, ...], DType], np.ndarray]

BOOL, U8, U16, U32, U64 = DType.BOOL, DType.U8, DType.U16, DType.U32, DType.U64
I8, I16, I32, I64, C64, C128 = DType.I8, DType.I16, DType.I32, DType.I64, DType.C64, DType.C128
F8E4M3, F8E5M2, F16, BF16, F32, F64 = DType.F8E4M3, DType.F8E5M2, DType.F16, DType.BF16, DType.F32, DType.F64
N, M = SizeSymbol("n"), SizeSymbol("m")
STATIC = {N: 5, M: 6}
SIZES = [{N: 3, M: 37}, {N: 1, M: 1}, {N: 18, M: 2}]
EMPTY_SIZES = [{N: 0, M: 3}, {N: 2, M: 0}]  # only for cases that are `empty_ok`

# (rtol, atol), as in torch.testing. Sums of many terms get more room through `Case.slack`.
TOLERANCES = {F16: (1e-3, 1e-5), BF16: (1.6e-2, 1e-5), F32: (1.3e-6, 1e-5), F64: (1e-12, 1e-12)}


def noise(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    if dtype.is_complex:
        return (rng.normal(size=shape) + 1j * rng.normal(size=shape)).astype(dtype.numpy)
    if dtype.is_float:
        return np.asarray(rng.normal(size=shape)).astype(dtype.numpy)
    return np.asarray(rng.integers(dtype.lowest, dtype.highest, shape, dtype.numpy, endpoint=True))


def between(low: int, high: int) -> Fill:
    """Whole numbers, so that ties are common and sums exact."""
    return lambda rng, shape, dtype: np.asarray(rng.integers(low, high, shape, endpoint=True)).astype(dtype.numpy)


def among(*values: Any) -> Fill:
    return lambda rng, shape, dtype: np.asarray(np.array(values, dtype.numpy)[rng.integers(0, len(values), shape)])


awkward = among(np.nan, np.inf, -np.inf, 0.0, -0.0, 1, 1, -1, 2.5, 2.5, -3, -3, 7, 0.5, 4, -8)
FLOAT_EDGES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 2, 3, -3, 1e-4, -0.3, 30, -95, 1e4]


@dataclass(frozen=True)
class Input:
    dtype: DType
    shape: Shape
    fill: Fill = noise


def given(values: Any, dtype: DType) -> Input:
    array = np.array(values, dtype.numpy)
    return Input(dtype, array.shape, lambda *_: array)


def all_pairs(values: Sequence[Any], dtype: DType) -> list[Input]:
    return [given(side, dtype) for side in zip(*itertools.product(values, repeat=2), strict=True)]


def integer_edges(dtype: DType) -> list[int]:
    return [dtype.lowest, dtype.highest, dtype.highest // 2 + 1, 0, 1, 2, 7, 100] + [-1, -7] * (not dtype.is_unsigned)


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., Any]
    arguments: tuple[Input, ...]
    empty_ok: bool = False
    slack: float = 1

    def __str__(self) -> str:
        return self.name

    @property
    def can_be_dynamic(self) -> bool:
        return any(not sizes.is_static(*argument.shape) for argument in self.arguments)

    def graph(self, dynamic: bool = False) -> Graph:
        shapes = [a.shape if dynamic else _sized(a.shape, STATIC) for a in self.arguments]
        return trace(self.function, [TensorType(s, a.dtype) for s, a in zip(shapes, self.arguments, strict=True)])

    def inputs(self, symbols: Mapping[SizeSymbol, int] = STATIC) -> list[np.ndarray]:
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        return [np.asarray(a.fill(rng, _sized(a.shape, symbols), a.dtype)) for a in self.arguments]

    def check(self, graph: Graph, inputs: Sequence[np.ndarray], results: Sequence[Any]) -> None:
        """Compares a target's results with the interpreter's, and names every result that differs."""
        failures = []
        for position, (actual, expected) in enumerate(zip(results, interpret(graph, inputs), strict=True)):
            try:
                assert_same(np.asarray(actual), expected, self.slack)
            except AssertionError as error:
                failures.append(f"result {position} {graph.results[position]}: {error}")
        if failures:
            raise AssertionError("\n".join(failures))


def _sized(shape: Shape, symbols: Mapping[SizeSymbol, int]) -> tuple[int, ...]:
    return tuple(sizes.substitute(sizes.normalize(size), symbols) for size in shape)


def assert_same(actual: np.ndarray, expected: np.ndarray, slack: float = 1) -> None:
    np.testing.assert_equal((actual.dtype, actual.shape), (expected.dtype, expected.shape))
    dtype = DType.of(expected)
    if dtype.category < 2:
        np.testing.assert_array_equal(actual, expected)
    else:
        rtol, atol = TOLERANCES.get(dtype.real, (0, 0))
        wide = np.complex128 if dtype.is_complex else np.float64
        np.testing.assert_allclose(actual.astype(wide), expected.astype(wide), rtol * slack, atol * slack)


CASES: list[Case] = []


def case(*arguments: Input, suffix: object = None, **options: Any) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        name = function.__name__ + (f"_{suffix}" if suffix else "")
        CASES.append(Case(name, function, arguments, **options))
        return function

    return register


def comparisons(a: Value, b: Value) -> list[Value]:
    return [emit(op, a, b) for op in ("eq", "ne", "lt", "le", "gt", "ge")]


def float_arithmetic(a: Value, b: Value) -> list[Value]:
    exact = [emit(op, a) for op in ("neg", "abs", "floor", "ceil", "round")]
    signs = [ops.sign_bit(x) & ~ops.is_nan(a) for x in exact]
    binary = [emit(op, a, b) for op in ("add", "sub", "mul", "div", "rem", "max", "min")]
    return [*exact, *signs, *binary, *comparisons(a, b), ops.where(a < b, a, b), a + 0.0, a * 0.0]


def float_functions(a: Value, b: Value) -> list[Value]:
    names = ("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "logistic", "erf")
    return [*(emit(op, a) for op in names), emit("pow", a, b), emit("atan2", a, b)]


def integer_arithmetic(a: Value, b: Value) -> list[Value]:
    unary = [emit(op, a) for op in ("neg", "abs", "not")]
    binary = [emit(op, a, b) for op in ("add", "sub", "mul", "max", "min", "and", "or", "xor")]
    divided = [ops.truncating_divide(a, b), ops.truncating_remainder(a, b), a // b, a % b]
    return [*unary, *binary, *divided, a << b, a >> b, *comparisons(a, b)]


for dtype in (F32, F64, F16, BF16):
    case(*all_pairs(FLOAT_EDGES, dtype), suffix=dtype)(float_arithmetic)
    case(*all_pairs(FLOAT_EDGES, dtype), suffix=dtype, slack=4)(float_functions)
for dtype in (I32, I64, U8, I8, I16, U16, U32, U64):
    case(*all_pairs(integer_edges(dtype), dtype), suffix=dtype)(integer_arithmetic)


@case(*all_pairs([False, True], BOOL))
def logic(a: Value, b: Value) -> list[Value]:
    return [~a, a & b, a | b, a ^ b, ops.eq(a, b), ops.ne(a, b), ops.where(a, b, ~b), ops.convert(a, F32), a + 1]


@case(given([0, 1, 2.9, -2.9, 100.5, -0.0, 0.1], F32), given([0, 1, 127, 128, 255, 7, 9], U8), Input(I32, (7,)))
def conversions(x: Value, small: Value, wide: Value) -> list[Value]:
    floats = [ops.convert(x, dtype) for dtype in (F16, BF16, I32, I8, U8, BOOL)]
    integers = [ops.convert(source, dtype) for source in (small, wide) for dtype in (I8, U8, I16, I32, F32, BOOL)]
    return [*floats, *integers, ops.convert(floats[0], BF16), ops.convert(floats[1], F16), ops.convert(small, F16)]


@case(given([0, 1, 3e9, 0.1, 1 + 2**-30], F64), Input(I64, (5,)), Input(U64, (5,)), Input(U32, (5,)))
def wide_conversions(x: Value, *integers: Value) -> list[Value]:
    converted = [ops.convert(source, dtype) for source in integers for dtype in (F32, F64, I64, U64, I32, U16)]
    return [*(ops.convert(x, dtype) for dtype in (F32, BF16, I64, U32, U64)), *converted]


@case(given([0, 1, -2.9, 0.3, 17, 0.004, 440, np.nan], F32), given([0, 1.5, -448, 2**-9, 3, 4, 5, np.nan], F8E4M3))
def eight_bit_floats(x: Value, y: Value) -> list[Value]:
    narrow = [ops.convert(x, F8E4M3), ops.convert(x, F8E5M2)]
    return [*narrow, ops.convert(narrow[1], F32), ops.convert(y, F32), ops.convert(y, BF16), ops.reverse(y, [0])]


@case(Input(F32, (N, M)), Input(I32, (N, M), between(0, 2**30)), Input(U8, (N, M)), Input(BF16, (N, M)), empty_ok=True)
def bitcasts(x: Value, bits: Value, small: Value, half: Value) -> list[Value]:
    return [ops.bitcast(x, I32), ops.bitcast(bits, F32), ops.bitcast(small, I8), ops.bitcast(half, I16)]


@case(Input(F32, (N, M)), Input(F32, (M,)), Input(F32, (N, 1)), Input(F32, ()), empty_ok=True)
def sources_and_broadcasts(x: Value, row: Value, column: Value, scalar: Value) -> list[Value]:
    n, m = x.shape
    table = np.arange(60, dtype=np.float32).reshape(3, 20)
    constants = [table.T, table > 30, table.astype(np.uint8) * 4, table.astype(BF16.numpy), np.float32(-np.inf)]
    counted = [ops.iota((n, m), 0) * m + ops.iota((n, m), 1), ops.arange(n + 1, I32), ops.size_value(n * m // 2)]
    spread = [x * row + column - scalar, ops.broadcast_to(column, (2, n, m)), ops.full((m, 2), 7, I16), scalar * 2]
    return [*(ops.constant(np.asarray(value)) for value in constants), *counted, *spread, x / (m + 1), x, x]


def movement(x: Value, y: Value) -> list[Value]:
    n, m, _ = x.shape
    shapes = [(n * m, 4), (n, 4 * m), (m, n, 2, 2), (4, m * n), (1, n, 1, m, 4, 1), (2 * m, 2 * n), (4 * n * m,)]
    views = [ops.reshape(x, shape) for shape in shapes] + [ops.reshape(ops.transpose(x, (1, 0, 2)), (n, m * 4))]
    slices = [x[1:], x[:, ::2, 1:4:2], x[:, -1:, 2], ops.reverse(x, (0, 2)), ops.transpose(x, (2, 0, 1))]
    joined = [ops.concatenate([x, y, x], 0), ops.concatenate([x, x[:, :, :1]], 2), ops.stack([y, y], 1)]
    padded = [ops.pad(x, (1, 0, 2), (0, n, 1), 1), ops.pad(x, (0, 1, 0), (1, 0, -1), 0, (1, 0, 2))]
    return views + slices + joined + padded


for dtype in (F32, BOOL, U8, I64, BF16, C64):
    case(Input(dtype, (N, M, 4)), Input(dtype, (2, M, 4)), suffix=dtype, empty_ok=True)(movement)


@case(Input(F32, (N + 2, M + 1)), Input(F32, (2, 1)), given([1, -3, 99], I64), Input(F32, ()))
def dynamic_windows(x: Value, update: Value, starts: Value, fill: Value) -> list[Value]:
    inside, below, above = (starts[i] for i in range(3))
    places = [(inside, inside), (below, above), (above, 0)]
    sliced = [ops.dynamic_slice(x, place, (2, x.shape[1] - 1)) for place in places]
    return [*sliced, *(ops.dynamic_update(x, update, place) for place in places), ops.pad(x, (1, 1), (0, 2), fill)]


def gathers(x: Value, i: Value, j: Value) -> list[Value]:
    return [ops.gather(x, [i]), ops.gather(x, [i, j]), ops.gather(x, [j, j, j]), ops.take(x, 2, j)]


def scatters(x: Value, updates: Value, i: Value) -> list[Value]:
    combiners = ("set", "or", "and") if x.dtype.is_bool else ("set", "add", "max", "min")
    rows = [ops.scatter(x, [i], updates, combiner) for combiner in combiners]
    backwards = x.shape[0] - 1 - ops.arange(x.shape[0] + 1)
    unique = ops.scatter(x, [backwards], ops.pad_axis(x, 0, 0, 1), unique=True)
    return [*rows, unique, ops.scatter(x, [i, i - 1], updates[..., 0], combiners[1])]


for dtype in (F32, U8, BOOL):
    positions = Input(I64, (M, 2), between(-2, 7))
    case(Input(dtype, (N, 4, 3)), positions, Input(I32, (2,), between(-1, 4)), suffix=dtype, empty_ok=True)(gathers)
    case(Input(dtype, (N, 3)), Input(dtype, (M, 2, 3)), positions, suffix=dtype, empty_ok=True, slack=4)(scatters)


@case(Input(F32, (N, 2), among(1, -1, 2)), Input(F32, (7 * M, 2), among(1, -1)), Input(I32, (7 * M,), between(-1, 6)))
def long_scatters(x: Value, updates: Value, i: Value) -> list[Value]:
    return [ops.scatter(x, [i], updates, combiner) for combiner in ("set", "add", "mul")]


def reductions(x: Value) -> list[Value]:
    combiners = ("and", "or") if x.dtype.is_bool else ("add", "mul", "max", "min")
    axes = itertools.cycle([(1,), (0, 2), (0, 1, 2), (2,), (0,)])
    return [ops.reduce(x, combiner, next(axes)) for combiner in combiners for _ in range(2)]


def scans(x: Value) -> list[Value]:
    combiners = ("and", "or") if x.dtype.is_bool else ("add", "mul", "max", "min")
    return [ops.scan(x, combiner, axis) for combiner, axis in zip(combiners, (1, 0, 1, 2), strict=False)]


def arg_reductions(x: Value) -> list[Value]:
    return [ops.arg_reduce(x, combiner, axis) for combiner in ("max", "min") for axis in (0, 1)]


def sorts(x: Value) -> list[Value]:
    return [*ops.sort_with_positions(x, 1), *ops.sort_with_positions(x, 0, descending=True), *ops.sort(x, axis=2)]


for dtype, fill in [(F32, awkward), (I32, between(-3, 3)), (U8, noise), (I64, noise), (F64, awkward), (BOOL, noise)]:
    summed = among(1, -1, 1, -1, 0.5, 2, 2, 0.5, 1, -1, 1, np.nan) if dtype.is_float else fill
    case(Input(dtype, (N, M, 3), summed), suffix=dtype, empty_ok=True)(reductions)
    case(Input(dtype, (N, M, 3), summed), suffix=dtype, empty_ok=True)(scans)
    case(Input(dtype, (N, M, 3), fill), suffix=dtype)(arg_reductions)
    case(Input(dtype, (N, M, 3), fill), suffix=dtype, empty_ok=True)(sorts)


def windows(x: Value) -> list[Value]:
    return [
        ops.window(x, "max", (3, 3), (2, 2), [(1, 1), (1, 1)]),
        ops.window(x, "add", (2, 3), (1, 2), [(0, 1), (2, 0)]),
        ops.window(x, "min", (2, 2), (1, 1), dilations=(2, 1)),
        ops.window(x, "max", (2,), (3,)),
        ops.window(x, "add", (2, 2, 2), (1, 2, 1)),
        ops.window(x, "max", (2, 2, 1), (1, 2, 1), [(1, 0), (0, 0), (0, 0)]),
        ops.window(x, "min", (2, 2, 1, 2), (1, 1, 2, 1), [(1, 0), (0, 0), (0, 0), (0, 0)]),
    ]


for dtype, fill in [(F32, awkward), (U8, noise), (I32, between(-99, 99))]:
    case(Input(dtype, (N, 3, M + 2, 5), fill), suffix=dtype)(windows)


def contractions(a: Value, b: Value, w: Value) -> list[Value]:
    dtype = I32 if a.dtype.bits == 8 else None
    return [
        ops.dot_general(a, w, ([2], [0]), dtype=dtype),
        ops.dot_general(b, w, ([1], [1]), dtype=dtype),
        ops.dot_general(a, a, ([2], [2]), ([0], [0]), dtype),
        ops.dot_general(a, b, ([1], [2]), ([0], [0]), dtype),
        ops.dot_general(a, a, ([0, 1], [0, 1]), dtype=dtype),
        ops.dot_general(a, a, ([2], [2]), ([1, 0], [1, 0]), dtype),
        ops.dot_general(w[0], w[1], ([], []), dtype=dtype),
        ops.dot_general(w[0], w[1], ([0], [0]), dtype=dtype),
    ]


for dtype in (F32, F64, F16, BF16, I8, U8, I32, I64, C64):
    operands = Input(dtype, (N, M, 4)), Input(dtype, (N, 3, M)), Input(dtype, (4, 3))
    case(*operands, suffix=dtype, empty_ok=True, slack=10)(contractions)


def convolutions(x: Value, w: Value) -> list[Value]:
    dtype = I32 if x.dtype.is_integer else None
    same, last = [(1, 1), (1, 0)], ops.transpose(x, (0, 2, 3, 1))
    return [
        ops.conv(x, w, (1, 1), same, dtype=dtype),
        ops.conv(x, w, (2, 1), [(2, 1), (0, 2)], (1, 2), dtype=dtype),
        ops.conv(x, w[:, :2], (1, 2), same, groups=2, dtype=dtype),
        ops.conv(x, w[:4, :1], (2, 2), same, groups=4, dtype=dtype),
        ops.conv(x, w[:, :1], (1, 1), same, groups=4, dtype=dtype),
        ops.conv(x, w, (1, 1), same, input_dilations=(2, 3), dtype=dtype),
        ops.conv(x, w[:, :, :1, :1], (2, 2), [(0, 0), (0, 0)], dtype=dtype),
        ops.conv(last, ops.transpose(w, (2, 3, 1, 0)), (1, 2), same, channels_last=True, dtype=dtype),
    ]


for dtype in (F32, I8, U8, BF16):
    case(Input(dtype, (N, 4, M + 2, 5)), Input(dtype, (8, 4, 3, 2)), suffix=dtype, slack=10)(convolutions)


@case(Input(F32, (N, 4, M + 2)), Input(F32, (6, 4, 3)), Input(F32, (N, 4, 3, M + 1, 4)), slack=10)
def other_convolutions(x: Value, w: Value, volume: Value) -> list[Value]:
    cube, flat = ops.reshape(w[:, :, :2], (6, 4, 2, 1, 1)) + ops.reshape(w[0, :, 0], (2, 2)), [(0, 0)] * 3
    swapped = ops.swap_axes(x, 0, 1)
    return [
        *(ops.conv(x, w[:4, : 4 // groups], (2,), [(1, 2)], groups=groups) for groups in (1, 2, 4)),
        *(ops.conv(volume, cube[:4, : 4 // groups], (1, 2, 1), flat, groups=groups) for groups in (1, 2, 4)),
        ops.conv(swapped, swapped[:, :, 1:], (1,), [(1, 1)]),  # a weight's gradient: the kernel has dynamic sizes
    ]


@case(Input(F32, (N, M)), Input(I64, (), between(2, 5)), empty_ok=True)
def control_flow(x: Value, limit: Value) -> list[Value]:
    branches = [ops.cond(limit > bar, lambda: [x + 1, limit], lambda: [x * x, limit * 2]) for bar in (0, 9)]
    looped = ops.while_loop(lambda i, y: i < limit, lambda i, y: [i + 1, y * 0.5 + x], [ops.constant(0), x])
    swapped = ops.repeat(x.shape[0], lambda i, a, b: [b, ops.maximum(a, b) + i], [x, ops.zeros_like(x)])
    grown = ops.while_loop(lambda y: y < 50, lambda y: [y * 2], [ops.convert(limit, F32)])

    def nested(i: Value, y: Value) -> list[Value]:
        return ops.cond(ops.eq(i % 2, 0), lambda: ops.repeat(2, lambda _, z: [z + 1], [y]), lambda: [-y])

    ops.check(limit > 0, "the limit must be positive")
    return [*branches[0], *branches[1], *looped, *swapped, *grown, *ops.repeat(3, nested, [x])]


@case(Input(F32, (N, M)), Input(F32, (M,)), empty_ok=True)
def composites(x: Value, y: Value) -> list[Value]:
    n = x.shape[0]
    kept = ops.composite("scaled", lambda v: [v * n, ops.full((n + 1,), 2, I32)], [y], kept=True, factor=2)
    return [
        *kept,
        ops.composite("shifted", lambda v: v + y, [x]),
        ops.composite("twice", lambda v: v + v, [x], kept=True),
    ]


@case(Input(F32, (M,)), empty_ok=True)
def data_dependent_sizes(x: Value) -> list[Value]:
    positive = x > 0
    count = ops.bind_size(ops.reduce_sum(positive), SizeSymbol("count"), x.shape[0])
    places = ops.where(positive, ops.scan(ops.convert(positive, I64), "add", 0) - 1, -1)
    chosen = ops.scatter(ops.full((count,), 0, F32), [places], x, unique=True)
    return [chosen * 2, ops.reduce_sum(chosen), ops.size_value(count)]


def complex_arithmetic(z: Value, w: Value) -> list[Value]:
    unary = [emit(op, z) for op in ("neg", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh")]
    binary = [emit(op, z, w) for op in ("add", "sub", "mul", "div", "pow", "eq", "ne")]
    parts = [abs(z), ops.conjugate(z), ops.imag(w), ops.convert(z, C64), z * (2 - 1j), ops.logistic(z), z]
    return unary + binary + parts


for dtype in (C64, C128):
    case(Input(dtype, (N, M)), Input(dtype, (N, M)), suffix=dtype, slack=10)(complex_arithmetic)


@case(Input(C64, (N, 3)), Input(C64, (M, 3), among(1j, -1, 1, -1j)), Input(I64, (M,), between(-1, 5)), slack=10)
def complex_structure(z: Value, w: Value, i: Value) -> list[Value]:
    reduced = [op(w, combiner, 0) for op in (ops.reduce, ops.scan) for combiner in ("add", "mul")]
    scattered = [ops.scatter(z, [i], w, combiner) for combiner in ("add", "mul")]
    looped = ops.repeat(2, lambda _, y: ops.cond(i[0] > 2, lambda: [y * z], lambda: [y + z]), [z])
    whole = ops.composite("square", lambda y: y * y, [z], kept=True)
    return [*reduced, *scattered, *looped, whole, ops.gather(z, [i]), ops.sort(i, w[:, 0])[1]]
