import concurrent.futures
import copy
import threading
import time

import pytest
import torch
from torch import nn

import torchlower
from tests.helpers import assert_matches, check_against_eager, slow
from torchlower.frontends.pytorch.capture.recorder import outside_tracing
from torchlower.runtime.compiled import CompiledFunction

ENGINES = pytest.mark.parametrize("engine", ["native", "xla", "iree"])
ROWS = 4096  # enough for the engines to write in place


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.randn(2, ROWS, 4))
        self.register_buffer("length", torch.tensor(0))

    def forward(self, row):
        self.rows[:, self.length[None]] = row
        self.length += 1
        return self.rows.sum(1)


class Calling(nn.Module):
    def __init__(self, cache, function):
        super().__init__()
        self.cache, self.function = cache, function

    def forward(self, *args):
        return self.function(self.cache, *args)


def results_written_in_place(monkeypatch):
    """Collects, for each call, the shapes of the results that the engine wrote over their arguments."""
    calls, launch = [], CompiledFunction._launch

    def watched(self, executable, tensors):
        results = launch(self, executable, tensors)
        calls.append([tuple(result.shape) for result in results if any(result is x for x in tensors)])
        return results

    monkeypatch.setattr(CompiledFunction, "_launch", watched)
    return calls


@ENGINES
def test_a_cache_is_written_in_place_and_stays_the_users(engine, monkeypatch):
    model, row, calls = Cache(), torch.randn(2, 1, 4), results_written_in_place(monkeypatch)
    compiled = check_against_eager(model, (row,), (row * 2,), engine=engine)
    address = model.rows.data_ptr()
    model.rows.zero_()
    assert_matches(compiled(row), row[:, 0])
    assert model.rows.data_ptr() == address and all((2, ROWS, 4) in call for call in calls)
    del compiled
    assert_matches(copy.deepcopy(model).rows[:, 2], row[:, 0])


@ENGINES
def test_outputs_never_share_memory_with_state(engine):
    model = Calling(Cache(), lambda cache, row: (cache.rows.clone(), cache(row), cache.rows.clone()))
    reference, rows = copy.deepcopy(model), torch.randn(2, 2, 1, 4)
    compiled = torchlower.compile(model, rows[0], engine=engine)
    assert_matches([compiled(row) for row in rows], [reference(row) for row in rows])


@ENGINES
def test_a_position_out_of_range_writes_nothing(engine):
    model, row = Cache(), torch.randn(2, 1, 4)
    checked, clamping = (torchlower.compile(model, row, engine=engine, check_indices=flag) for flag in (True, False))
    before = model.rows.clone()
    model.length.fill_(ROWS)
    with pytest.raises(torchlower.ArgumentError, match=r"out of range.*test_state.py:\d+"):
        checked(row)
    assert model.length == ROWS
    clamping(row)
    assert torch.equal(model.rows, before)


def test_bad_calls_leave_state_alone():
    model, row = Cache(), torch.randn(2, 1, 4)
    compiled = torchlower.compile(model, row)
    compiled(row)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(torchlower.ArgumentError, match="must be 4"):
        compiled(torch.randn(2, 1, 5))
    with pytest.raises(torchlower.ArgumentError, match="share memory"):
        compiled(model.rows[:, 7:8])
    assert_matches(model.state_dict(), before, 0)
    model.rows.data = model.rows[:1]
    with pytest.raises(torchlower.ArgumentError, match="'rows' had shape"):
        compiled(row)


def test_autograd_notices_that_state_was_overwritten():
    model, row = Cache(), torch.randn(2, 1, 4)
    loss = (model.rows * torch.ones((), requires_grad=True)).sum()
    torchlower.compile(model, row)(row)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(("target", "weights"), [("stablehlo", "inline"), *slow(("linalg", "external"))])
def test_a_function_that_only_reads_sees_what_another_writes(target, weights, tmp_path):
    cache, row = Cache(), torch.randn(2, 1, 4)
    reference = copy.deepcopy(cache)
    programs = {
        "append": torch.export.export(cache, (row,)),
        "total": torch.export.export(Calling(cache, lambda cache: cache.rows.sum(1) * cache.length), ()),
    }
    module = torchlower.lower(programs, target=target, weights=weights)
    module.save(tmp_path / "cache.mlir")
    for functions in (torchlower.load(tmp_path / "cache.mlir").compile(), module.compile()):
        eager = copy.deepcopy(reference)
        for _ in range(2):
            assert_matches(functions.append(row), eager(row))
            assert_matches(functions.total(), eager.rows.sum(1) * eager.length)


@ENGINES
def test_random_values_are_fresh_repeatable_and_rightly_distributed(engine):
    def draw(x):
        return torch.rand_like(x), torch.randn_like(x), torch.randint_like(x, 10), torch.bernoulli(x + 0.3)

    x = torch.zeros(20_000)
    compiled = torchlower.compile(draw, x, engine=engine)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert_matches(compiled(x), first, 0)
    for ours, other, theirs in zip(first, second, draw(x), strict=True):
        assert abs(torch.corrcoef(torch.stack([ours, other]))[0, 1]) < 0.03
        places = theirs.unique()
        below = [torch.searchsorted(sample.sort().values, places, right=True) / len(x) for sample in (ours, theirs)]
        assert (below[0] - below[1]).abs().max() < 0.0195  # Kolmogorov-Smirnov, at the 0.1% level


def in_threads(function, count):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        return list(pool.map(function, range(count)))


def test_lowering_in_several_threads():
    models, x = (
        [nn.Sequential(nn.Linear(4, 3 + i), nn.ReLU(True), nn.LayerNorm(3 + i)) for i in range(4)],
        torch.randn(2, 4),
    )
    shared = in_threads(lambda i: str(torchlower.lower(models[i % 2], x)), 4)
    assert shared == [str(torchlower.lower(model, x)) for model in models[:2]] * 2
    assert_matches(in_threads(lambda i: torchlower.compile(models[i], x)(x), 4), [model(x) for model in models])


def test_a_model_is_not_read_while_another_thread_traces_it():
    is_traced, x = threading.Event(), torch.randn(2, 4)

    class Slow(nn.Linear):
        def forward(self, x):
            if not is_traced.is_set():
                is_traced.set()
                time.sleep(0.2)
            return super().forward(x)

        def parameters(self, recurse=True):
            seen.add(type(self.weight))
            return super().parameters(recurse)

    def lower(thread):
        assert not thread or is_traced.wait(60)
        return str(torchlower.lower(model, x))

    model, seen = Slow(4, 3), set()
    first, second = in_threads(lower, 2)
    assert first == second
    assert seen == {nn.Parameter}


def test_a_thread_that_applies_rules_leaves_another_threads_trace_alone():
    steps, x = threading.Barrier(2, timeout=60), torch.randn(4)

    def apply_rules():
        steps.wait()
        with outside_tracing():
            steps.wait()
            steps.wait()
        steps.wait()

    def program(x):
        y = x + 1
        steps.wait()
        steps.wait()
        y.mul_(2)
        steps.wait()
        steps.wait()
        return y

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        other = pool.submit(apply_rules)
        compiled = torchlower.compile(program, x)
        other.result()
    assert_matches(compiled(x), (x + 1) * 2)


@ENGINES
def test_compiling_and_calling_while_another_thread_exports(engine):
    steps, model, x = threading.Barrier(2, timeout=120), nn.Linear(8, 9), torch.randn(37, 8)
    expected, program = model(x), torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))

    class Waiting(nn.Module):
        def forward(self, x):
            steps.wait()
            steps.wait()
            return x + 1

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        other = pool.submit(torch.export.export, Waiting(), (x,))
        steps.wait()
        try:
            actual = torchlower.compile(program, engine=engine)(x)
        finally:
            steps.wait()
        other.result()
    assert_matches(actual, expected)


@ENGINES
def test_calling_from_several_threads(engine):
    model, inputs = nn.Linear(4, 3), [torch.randn(2 + i % 3, 4) for i in range(60)]
    compiled = torchlower.compile(model, inputs[1], engine=engine, dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert_matches(in_threads(lambda i: compiled(inputs[i]), 60), [model(x) for x in inputs])


def test_threads_that_share_state_lose_no_write():
    model, row = Cache(), torch.ones(2, 1, 4)
    functions = [torchlower.compile(model, row) for _ in range(2)]
    in_threads(lambda i: functions[i % 2](row * i), 100)
    assert model.length == 100 and model.rows[0, :100, 0].sort().values.tolist() == list(range(100))


def test_threads_that_share_a_training_step_lose_no_update():
    model = nn.ParameterList([torch.zeros(10_000)])
    step = torchlower.train_step(model, torch.optim.SGD(model.parameters(), 1.0), lambda model: model[0].sum())
    in_threads(lambda _: step(), 40)
    assert model[0].eq(-40).all() and step.compilations == 1


def test_a_python_number_that_the_program_changes_gets_a_warning():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    model = nn.Sequential(Counting())
    with pytest.warns(UserWarning, match=r"changes '0\.calls' from 0 to 1"):
        torchlower.lower(model, torch.ones(2))
    assert model[0].calls == 0
