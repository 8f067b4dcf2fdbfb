from hypothesis import given
from hypothesis import strategies as st

from torchlower.ir import sizes
from torchlower.ir.sizes import SizeSymbol

N, M = SizeSymbol("n"), SizeSymbol("m", 1, 9)

trees = st.recursive(
    st.integers(-6, 6) | st.sampled_from([N, M]),
    lambda inner: (
        st.tuples(st.sampled_from(["add", "mul", "max", "min"]), inner, inner)
        | st.tuples(st.just("floor_div"), inner, st.sampled_from([2, 3, 4, -2, M, 2 * M]))
    ),
    max_leaves=7,
)


def build(tree, values):
    if not isinstance(tree, tuple):
        return sizes.substitute(tree, values)
    name, a, b = tree
    return sizes.normalize(sizes.OPERATIONS[name](build(a, values), build(b, values)))


@given(trees, st.integers(0, 30), st.integers(1, 9))
def test_simplification_keeps_the_value_and_bounds_hold_it(tree, n, m):
    symbolic, expected = build(tree, {}), build(tree, {N: n, M: m})
    assert sizes.substitute(symbolic, {N: n, M: m}) == expected
    low, high = sizes.bounds(symbolic)
    assert low <= expected <= high


def test_equal_sizes_take_one_form():
    assert sizes.normalize(((N - 1) // 2) // 2 + 1) == sizes.floor_div(N + 3, 4)
    assert sizes.floor_div(4 * N * M, 2 * M) == 2 * N


def test_comparisons_have_three_answers():
    assert [sizes.at_most(M, 9), sizes.at_most(M, 0), sizes.at_most(M, N)] == [True, False, None]


def test_symbols_are_solved_from_derived_sizes():
    assert sizes.solve_symbols([4, 2 * N + 1, N + M]) == [(N, 1, 2, 1), (M, 2, 1, N)]
