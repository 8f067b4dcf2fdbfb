"""What a step reads and writes in Python. Each program runs as an eager loop and as a compiled step."""

import collections
import contextvars
import copy
import dataclasses
import functools
import itertools
import math
import operator
import os
import random
import sys
import threading
import types
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import torchlower

X = torch.linspace(-1, 2, 8).reshape(2, 4)
STRENGTH = 1.0


def energy(model, x=X):
    return model(x).square().mean()


def eager_loop(model, optimizer, loss_fn=energy, before_update=None):
    def step(*batch):
        model.zero_grad()
        optimizer.zero_grad()
        loss = loss_fn(model, *batch)
        loss.backward()
        with torch.no_grad():
            (before_update or id)(model)
        optimizer.step()
        return loss.detach()

    return step


def like_eager(compilations):
    """Makes a test of `program(make_step, model, optimizer)`, which returns what else to compare."""

    def decorate(program):
        def test():
            steps, results, model = [], [], nn.Linear(4, 3)

            def compiled(model, optimizer, loss_fn=energy, **options):
                steps.append(torchlower.train_step(model, optimizer, loss_fn, engine="interpreter", **options))
                return steps[-1]

            for make_step, each in ((eager_loop, copy.deepcopy(model)), (compiled, model)):
                torch.manual_seed(0)
                seen = program(make_step, each, optim.SGD(each.parameters(), 0.1))
                results.append([each.state_dict(), seen])
            torch.testing.assert_close(results[1], results[0])
            assert sum(step.compilations for step in steps) == compilations

        return test

    return decorate


def repeat(step, count=3):
    return [step() for _ in range(count)]


@dataclasses.dataclass(slots=True)
class Settings:
    gain: float = 1.0


class Defaults:
    gain = 1.0


@pytest.mark.filterwarnings("ignore:this training step")
@like_eager(compilations=10)
def test_a_change_to_anything_that_was_read_takes_effect(make_step, model, optimizer):
    global STRENGTH
    STRENGTH, Defaults.gain, local = 1.0, 1.0, 1.0
    model.scales, model.level_1 = {"adapter": [1.0]}, 1.0
    settings, defaults, array, argument = Settings(), Defaults(), np.ones(1), types.SimpleNamespace(gain=1.0)

    def loss_fn(model, given, level):
        gains = [STRENGTH, local, settings.gain, defaults.gain, float(array[0]), given.gain]
        return energy(model) * math.prod(gains) * model.scales["adapter"][0] * getattr(model, f"level_{level}")

    step = functools.partial(make_step(model, optimizer, loss_fn), argument, 1)
    losses = [step()]
    for STRENGTH in [0.9]:  # noqa: B007
        losses.append(step())
    for local in [0.9]:  # noqa: B007
        losses.append(step())
    for place, key in [(model.scales["adapter"], 0), (array, 0)]:
        place[key] = 0.9
        losses.append(step())
    for owner, name in [(x, "gain") for x in (settings, Defaults, defaults, argument)] + [(model, "level_1")]:
        setattr(owner, name, getattr(owner, name) * 0.9)
        losses.append(step())
    return losses


@like_eager(compilations=5)
def test_values_kept_out_of_sight(make_step, model, optimizer):
    local, variable, settings = threading.local(), contextvars.ContextVar("gain"), types.SimpleNamespace(hidden=1.0)
    local.gain, read = 1.0, operator.attrgetter("hidden")
    variable.set(1.0)

    def loss_fn(model):
        return energy(model) * local.gain * variable.get() * read(settings) * float(os.getenv("LOSS_GAIN", "1"))

    step = make_step(model, optimizer, loss_fn)
    step()
    local.gain = 0.5
    step()
    variable.set(0.5)
    step()
    settings.hidden = 3.0
    step()
    with mock.patch.dict(os.environ, LOSS_GAIN="2"):
        step()


class Trainer:
    def __init__(self):
        self.steps_done, self.history, self.state = 0, [], {"epoch": 0, "gain": 0.5}

    def loss(self, model, settings):
        return energy(model) * self.state["gain"] * settings.gain * self.weights[0] * self.mask.mean()


@like_eager(compilations=1)
def test_what_was_not_read_or_is_replaced_by_its_like_compiles_nothing(make_step, model, optimizer):
    trainer = Trainer()
    step = make_step(model, optimizer, trainer.loss)
    for count in range(4):
        trainer.weights, trainer.mask, model.global_step = [float("0.5")], torch.full((2,), count / 2), count
        trainer.history.append(step(Settings(2.0)))
        trainer.steps_done += 1
        trainer.state["epoch"] += 1
    return trainer.history


@like_eager(compilations=1)
def test_counters_logs_and_kept_tensors_are_written_on_every_step(make_step, model, optimizer):
    calls, log, rates, totals, first = 0, [], [], {"sum": torch.zeros(())}, torch.ones(2, 3)
    model.passes, model.carried, model.latest = 0, first, None

    def loss_fn(model):
        nonlocal calls
        calls += 1
        model.passes += 2
        y = model(X) + model.carried
        model.carried, model.latest = y.detach() / 2, {"y": y}
        loss = y.square().mean()
        totals["sum"] = totals["sum"] + loss.detach()
        log.append((loss.item(), loss.detach()))
        rates.append(optimizer.param_groups[0]["lr"])
        return loss

    step, kept = make_step(model, optimizer, loss_fn), []
    for _ in range(3):
        step()
        kept.append(model.latest["y"].detach())
        optimizer.param_groups[0]["lr"] /= 2
    model.carried = first
    step()
    return calls, model.passes, [(torch.tensor(a), b) for a, b in log], rates, totals, kept, first


@like_eager(compilations=1)
def test_a_change_to_an_argument_reaches_the_caller(make_step, model, optimizer):
    def loss_fn(model, batch, notes):
        batch["y"] = model(batch.pop("x"))
        notes.append(batch["y"].sum())
        return batch["y"].square().mean()

    step, batches = make_step(model, optimizer, loss_fn), [({"x": X * n}, []) for n in (1, 2)]
    for batch in batches:
        step(*batch)
    return batches


@like_eager(compilations=3)
def test_hooks_and_methods_added_later(make_step, model, optimizer):
    step = make_step(model, optimizer)
    step()
    with model.register_forward_hook(lambda module, args, y: y * 2):
        step()
    step()
    model.bias.register_hook(lambda grad: grad * 3)
    step()


@like_eager(compilations=1)
def test_parameters_are_the_same_by_every_route(make_step, model, optimizer):
    listed, paired, exempt = [model.weight], (model.bias,), {id(model.bias)}
    factors = {model.weight: 0.5, model.bias: 2.0}
    model.weight.gain = 3.0

    def before_update(model):
        nn.utils.clip_grad_norm_(listed, 0.2)
        nn.utils.clip_grad_value_(paired, 0.1)
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.15)
        for p in model.parameters():
            p.grad = p.grad * factors[p] * getattr(p, "gain", 1) + (0 if id(p) in exempt else p)

    repeat(make_step(model, optimizer, before_update=before_update))


@like_eager(compilations=1)
def test_assignments_to_data(make_step, model, optimizer):
    average, lagging, saved = copy.deepcopy(model).requires_grad_(False), torch.zeros(3), {}
    model.register_buffer("seen", torch.zeros(()))
    model.weight.register_post_accumulate_grad_hook(lambda p: setattr(p.grad, "data", p.grad.data / 2))

    def loss_fn(model):
        exact = model.weight.data
        model.weight.data = exact.sign()
        model.seen.data = model.seen + 1
        saved["exact"] = exact
        return energy(model)

    def before_update(model):
        model.weight.data = saved.pop("exact").clamp(-0.3, 0.3)
        model.bias.grad.data = model.bias.grad.data * 2
        lagging.data.mul_(0.5).add_(model.bias.data)
        for ours, theirs in zip(average.parameters(), model.parameters(), strict=True):
            ours.data = 0.9 * ours.data + 0.1 * theirs.data

    return repeat(make_step(model, optimizer, loss_fn, before_update=before_update)), average.state_dict(), lagging


class Lookahead(optim.Optimizer):
    """Has no state or hooks of its own, as it never calls `Optimizer.__init__`."""

    def __init__(self, inner):
        self.inner, self.defaults = inner, inner.defaults
        self.param_groups, self.state = inner.param_groups, collections.defaultdict(dict)

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()
        for p in self.param_groups[0]["params"]:
            slow = self.state[p].setdefault("slow", p.data.clone())
            p.data.copy_(slow.lerp_(p.data, 0.5))


@like_eager(compilations=2)
def test_a_wrapper_around_an_optimizer_with_state_of_its_own(make_step, model, _):
    inner, calls = optim.Adam(model.parameters(), 0.1, foreach=True), []
    inner.register_step_post_hook(lambda *_: calls.append(1))
    step = make_step(model, Lookahead(inner))
    for inner.param_groups[0]["lr"] in (0.1, 0.2, 0.05, 0.3):
        step()
    return calls, inner.state_dict()["state"]


class PythonAdam(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "beta": 0.9, "warm": 0})
        self.taken = 0

    @torch.no_grad()
    def step(self):
        self.taken += 1
        for group in self.param_groups:
            group["warm"] += 1
            for p in group["params"]:
                state, rate = self.state[p], group["lr"]
                state["step"] = state.get("step", 0) + 1
                state["square"] = state.get("square", torch.zeros_like(p)).lerp(p.grad**2, 1 - group["beta"])
                rate *= math.sqrt(1 - group["beta"] ** state["step"]) * group["warm"] / self.taken**2
                p.addcdiv_(p.grad, state["square"].sqrt() + 1e-3, value=-rate)
            group["lr"] = group["lr"] * 0.9


@like_eager(compilations=3)
def test_an_optimizer_that_counts_in_python(make_step, model, _):
    optimizer = PythonAdam(model.parameters())
    repeat(make_step(model, optimizer))
    return optimizer.taken, optimizer.state_dict()["state"], optimizer.param_groups[0]["lr"]


@like_eager(compilations=2)
def test_optimizer_hooks_and_a_replaced_step(make_step, model, optimizer):
    order = []

    def halve(optimizer, *_):
        order.append(0)
        optimizer.param_groups[0]["params"][0].grad.mul_(0.5)

    def step_and_shrink(plain=optimizer.step):
        plain()
        model.bias.data.mul_(0.5)
        order.append(2)

    step = make_step(model, optimizer)
    with register_optimizer_step_pre_hook(halve), register_optimizer_step_post_hook(lambda *_: order.append(1)):
        repeat(step, 2)
        optimizer.step = step_and_shrink
        repeat(step, 2)
    return order


@like_eager(compilations=1)
def test_a_gradient_scaler(make_step, model, optimizer):
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=2)
    scaler.scale(torch.ones(()))
    step = make_step(
        model, optimizer, lambda m: scaler.scale(energy(m)), before_update=lambda _: scaler.unscale_(optimizer)
    )
    for _ in range(3):
        step()
        scaler.update()
    return scaler.get_scale()


@pytest.mark.parametrize("normalize", [nn.utils.spectral_norm, nn.utils.weight_norm])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weights_that_a_hook_computes(normalize):
    @like_eager(compilations=1)
    def check(make_step, model, _):
        normalize(model)
        return repeat(make_step(model, optim.SGD(model.parameters(), 0.1))), model.weight.detach()

    check()


@like_eager(compilations=2)
def test_a_value_that_only_a_branch_of_cond_reads(make_step, model, optimizer):
    settings = types.SimpleNamespace(gain=1.0)

    def loss_fn(model):
        y = model(X)
        return torch.cond(y.sum() > -100, lambda y: y * settings.gain, lambda y: y * 0, (y,)).square().mean()

    step = make_step(model, optimizer, loss_fn)
    for settings.gain in (1.0, 2.0):
        step()


def test_the_warning_names_what_keeps_changing():
    model, schedule = nn.Linear(1, 1, bias=False), {}
    optimizer = optim.SGD(model.parameters(), 0.1)
    step = torchlower.train_step(model, optimizer, lambda m: m.weight.sum() * schedule["gain"], engine="interpreter")
    with pytest.warns(UserWarning, match=r"because 'schedule\['gain'\]' changed"):
        for schedule["gain"] in range(8):
            step()


COUNTER, TALLY, LIMITS = itertools.count(1), np.zeros(1), torch.ones(1)


@pytest.mark.parametrize(
    ("gain", "message"),
    [
        (lambda: random.random(), "draws from 'random.random'"),
        (lambda: np.random.rand(), "draws from 'np.random.rand'"),
        (lambda: next(COUNTER), "iterator 'COUNTER'"),
        (lambda: TALLY.fill(TALLY[0] + 1) or 1, "ndarray 'TALLY'"),
        (lambda: torch.manual_seed(0) and torch.rand(()), "seeds or rewinds"),
        (lambda: float(LIMITS.numpy()[0]), "numpy"),
    ],
)
def test_what_cannot_be_repeated_is_refused_and_undone(gain, message):
    def loss_fn(model):
        model.notes.append(energy(model))
        model.marked = True
        return energy(model) * gain()

    model, profile = nn.Linear(4, 3), sys.getprofile()
    model.notes, parameters = [], list(model.parameters())
    with pytest.raises(torchlower.LoweringError, match=message):
        torchlower.train_step(model, optim.SGD(parameters, 0.1), loss_fn)()
    assert (model.notes, hasattr(model, "marked"), sys.getprofile()) == ([], False, profile)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))


def test_a_scheduler_inside_the_step_is_refused():
    model = nn.Linear(4, 3)
    optimizer = optim.SGD(model.parameters(), 0.1)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with pytest.raises(torchlower.LoweringError, match="between steps"):
        torchlower.train_step(model, optimizer, energy, before_update=lambda _: schedule.step())()
    assert (optimizer.param_groups[0]["lr"], schedule.last_epoch) == (0.1, 0)
