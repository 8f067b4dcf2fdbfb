"""Random programs of mixed operators, types, views and in-place writes, against eager.

Every step is exact on the small whole numbers and halves that the inputs hold, so results must be equal. A long run is
`pytest -m slow tests/test_random_programs.py`.
"""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchlower
from tests.helpers import assert_matches
from torchlower.driver.decomposition import for_rules
from torchlower.driver.frontend import capture
from torchlower.frontends.pytorch.rules.lowering import lower_program
from torchlower.ir.interpreter import interpret
from torchlower.options import CompileOptions
from torchlower.passes.simplify import simplify
from torchlower.tensors import to_array, to_tensor

DTYPES = [torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool, torch.float64]


def _axis(x, k):
    return k % max(x.ndim, 1)


def _positions(x, k):
    return torch.arange(2) * k % x.shape[0] - x.shape[0]


# Each takes two tensors made earlier, and a small integer.
STEPS = {
    "add": lambda a, b, k: a + b,
    "subtract": lambda a, b, k: torch.sub(a, b, alpha=k),
    "multiply": lambda a, b, k: a.clamp(max=4) * (b > 0),
    "scale": lambda a, b, k: a * 0.5,
    "floor divide": lambda a, b, k: a // (k + 1),
    "remainder": lambda a, b, k: a % (k - 2 or 3),
    "maximum": lambda a, b, k: torch.maximum(a, b),
    "compare": lambda a, b, k: a <= b,
    "xor": lambda a, b, k: a ^ b,
    "where": lambda a, b, k: torch.where(a > k, a, b),
    "convert": lambda a, b, k: a.abs().to(DTYPES[k]),
    "sum": lambda a, b, k: a.sum(_axis(a, k), keepdim=k > 2),
    "argmax": lambda a, b, k: a.argmax(_axis(a, k)),
    "cumsum": lambda a, b, k: a.cumsum(_axis(a, k)),
    "sort": lambda a, b, k: a.sort(dim=_axis(a, k), descending=k > 2, stable=True).indices,
    "matmul": lambda a, b, k: a.clamp(-3, 3).float() @ b.sign().float().mT,
    "concatenate": lambda a, b, k: torch.cat([a, b], _axis(a, k)),
    "flip": lambda a, b, k: a.flip(_axis(a, k)),
    "index": lambda a, b, k: a[_positions(a, k)],
    "pad": lambda a, b, k: torch.nn.functional.pad(a, (k - 1, 1), value=1),
    "transpose": lambda a, b, k: a.transpose(0, -1),
    "reshape": lambda a, b, k: a.reshape(-1, [1, 2, 4][k % 3]),
    "slice": lambda a, b, k: a[..., k % 2 :: 1 + k // 3],
    "select": lambda a, b, k: a.select(_axis(a, k), -1),
    "diagonal": lambda a, b, k: a.diagonal(k % 2),
    "unsqueeze": lambda a, b, k: a.unsqueeze(k % (a.ndim + 1)),
    "select scatter": lambda a, b, k: a.select_scatter(a.select(_axis(a, k), 0) + 1, _axis(a, k), -1),
    "add in place": lambda a, b, k: a.add_(b.clone()),
    "copy in place": lambda a, b, k: a.copy_(b.abs().clone()),
    "fill in place": lambda a, b, k: a.masked_fill_(b > 1, k),
    "clamp in place": lambda a, b, k: a.clamp_(max=k),
    "put in place": lambda a, b, k: a.index_put_((_positions(a, k),), torch.ones((), dtype=a.dtype), accumulate=True),
}
steps = st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 20), st.integers(0, 20), st.integers(0, 5))
programs = st.tuples(
    st.lists(steps, min_size=4, max_size=14), st.lists(st.sampled_from(DTYPES), min_size=2, max_size=2)
)


def execute(chosen, inputs):
    pool = list(inputs)
    for name, first, second, k in chosen:
        pool.append(STEPS[name](pool[-1 - first % len(pool)], pool[-1 - second % len(pool)], k))
    return pool[len(inputs) :]


def make_inputs(dtypes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-3, 6, (4, 4), generator=generator).to(dtype) for dtype in dtypes]


def without_invalid_steps(candidates, dtypes):
    chosen = []
    for step in candidates:
        try:
            execute([*chosen, step], make_inputs(dtypes))
            chosen.append(step)
        except (RuntimeError, IndexError, NotImplementedError, ZeroDivisionError):
            continue
    return chosen


def check(program, engines):
    candidates, dtypes = program
    chosen = without_invalid_steps(candidates, dtypes)

    def function(x, y):
        return x + 0, *execute(chosen, (x, y))

    written = make_inputs(dtypes)
    expected = function(*written)
    graph, signature = lower_program(for_rules(capture(function, make_inputs(dtypes)), CompileOptions()))
    updates = [written["xy".index(slot.name)] for slot in signature.results if slot.kind == "input"]
    for each in (graph, simplify(graph)):
        results = interpret(each, [to_array(tensor) for tensor in make_inputs(dtypes)])
        assert_matches([to_tensor(result) for result in results], [*updates, *expected], 0)
    for engine in engines:
        inputs = make_inputs(dtypes)
        assert_matches(torchlower.compile(function, inputs, engine=engine)(*inputs), expected, 0)
        assert_matches(inputs, written, 0)


@settings(max_examples=15)
@given(programs)
def test_a_few_programs(program):
    check(program, ["xla"])


@pytest.mark.slow
@pytest.mark.parametrize(("engines", "count"), [([], 600), (["xla", "iree"], 80)])
def test_many_programs(engines, count, monkeypatch):
    monkeypatch.setattr("torchlower.engines.iree.runtime._SMALL", 1)  # so that IREE is lent these small tensors
    settings(max_examples=count)(given(programs)(lambda program: check(program, engines)))()
