import copy
import os
import signal
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import torchlower
from tests.helpers import assert_matches, slow, slow_except
from torchlower.engines.xla import host


def mlp(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3))


def squared_error(model, x, y):
    return F.mse_loss(model(x), y)


def batch(size=6, dtype=torch.float32):
    return torch.randn(size, 4, dtype=dtype), torch.randn(size, 3, dtype=dtype)


class Twins:
    """One model trained by a compiled step, and a copy of it trained in eager."""

    def __init__(self, model, make_optimizer, loss_fn=squared_error, tolerance=1e-4, **options):
        self.model, self.eager = model, copy.deepcopy(model)
        self.optimizer, self.eager_optimizer = make_optimizer(self.model), make_optimizer(self.eager)
        self.step = torchlower.train_step(model, self.optimizer, loss_fn, **options)
        self.loss_fn, self.tolerance, self.options = loss_fn, tolerance, options

    def train(self, *args, **kwargs):
        self.eager_optimizer.zero_grad()
        expected = self.loss_fn(self.eager, *args, **kwargs)
        (expected[0] if isinstance(expected, tuple) else expected).backward()
        self.options.get("before_update", id)(self.eager)
        if "max_grad_norm" in self.options:
            nn.utils.clip_grad_norm_(self.eager.parameters(), self.options["max_grad_norm"])
        self.eager_optimizer.step()
        assert_matches(self.step(*args, **kwargs), expected, self.tolerance)
        assert_matches(
            self.model.state_dict(),
            self.eager.state_dict(),
            self.tolerance,
            cancels="a weight near 0 moves as far as any",
        )
        ours, theirs = (o.state_dict()["state"] for o in (self.optimizer, self.eager_optimizer))
        assert {i: sorted(s) for i, s in ours.items()} == {i: sorted(s) for i, s in theirs.items()}
        assert_matches([[ours[i][key] for key in state] for i, state in theirs.items()], theirs, self.tolerance)


def adamw(model):
    """Near zero, the update multiplies a gradient's rounding error by `lr / eps`, and a wide layer has such ones."""
    return optim.AdamW(model.parameters(), 0.01, eps=0.01)


def sgd(model):
    return optim.SGD(model.parameters(), 0.1)


OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.01, nesterov=True),
    "sgd_dampened": lambda p: optim.SGD(p, 0.1, momentum=0.9, dampening=0.3),
    "adam": lambda p: optim.Adam(p, torch.tensor(0.01), weight_decay=0.1, amsgrad=True, maximize=True),
    "adamw_fused": lambda p: optim.AdamW(p, 0.01, fused=True),
    "rmsprop": lambda p: optim.RMSprop(p, 0.01, momentum=0.5, centered=True),
    "adagrad": lambda p: optim.Adagrad(p, 0.1, lr_decay=0.1, foreach=True),
    "adadelta": lambda p: optim.Adadelta(p),
    "adamax": lambda p: optim.Adamax(p),
    "nadam": lambda p: optim.NAdam(p),
    "radam": lambda p: optim.RAdam(p),
    "adafactor": lambda p: optim.Adafactor(p, 0.5, weight_decay=0.1),
    "asgd": lambda p: optim.ASGD(p),
}


RARE = ("adadelta", "adamax", "nadam", "radam", "asgd")


@pytest.mark.parametrize("name", slow_except(OPTIMIZERS, *OPTIMIZERS.keys() - RARE))
def test_optimizer_agrees_with_eager(name):
    twins = Twins(nn.Linear(4, 3), lambda model: OPTIMIZERS[name](model.parameters()))
    for _ in range(7):
        twins.train(*batch())
    assert twins.step.compilations == (2 if name == "sgd_dampened" else 1)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last, self.unused = (nn.Linear(4, n, bias=False) for n in (4, 4, 3, 3))
        self.second.weight = self.first.weight
        self.norm = nn.BatchNorm1d(4)
        self.norm.bias.requires_grad_(False)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return self.last(self.norm(self.second(self.first(x).relu_())))


@pytest.mark.parametrize("engine", ["native", "xla", "iree"])
def test_groups_ties_statistics_clipping_and_a_schedule_in_one_program(engine):
    def grouped(model):
        matrices, vectors = ([p for p in model.parameters() if p.ndim == rank] for rank in (2, 1))
        return optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], 0.01)

    twins = Twins(Mixed(), grouped, engine=engine, max_grad_norm=0.1)
    schedules = [
        optim.lr_scheduler.OneCycleLR(o, 0.05, total_steps=8) for o in (twins.optimizer, twins.eager_optimizer)
    ]
    with warnings.catch_warnings(action="error", category=UserWarning):
        for _ in range(6):
            twins.train(*batch())
            for schedule in schedules:
                schedule.step()
    assert twins.step.compilations == 1
    assert all(p.grad is None for p in twins.model.parameters())


def test_changes_between_steps_take_effect():
    twins = Twins(Mixed(), sgd)
    twins.train(*batch())
    twins.train(*batch(3))
    for optimizer in (twins.optimizer, twins.eager_optimizer):
        optimizer.param_groups[0]["weight_decay"] = 0.1
    twins.train(*batch())
    for model in (twins.model, twins.eager):
        model.eval().last.requires_grad_(False)
    twins.train(*batch())
    assert twins.step.compilations == 4


@pytest.mark.parametrize(("engine", "width"), [("native", 8), ("xla", 8), ("xla", 2048)])  # XLA donates a large one
def test_a_checkpoint_resumes_in_eager_and_back(engine, width):
    twins = Twins(mlp(width), adamw, engine=engine)
    twins.train(*batch())
    saved = copy.deepcopy((twins.model.state_dict(), twins.optimizer.state_dict()))
    twins.train(*batch())
    for assign in (False, True):
        for model, optimizer in ((twins.model, twins.optimizer), (twins.eager, twins.eager_optimizer)):
            model.load_state_dict(copy.deepcopy(saved[0]), assign=assign)
            optimizer.param_groups[0]["params"] = list(model.parameters())
            optimizer.state.clear()
            optimizer.load_state_dict(copy.deepcopy(saved[1]))
        twins.train(*batch())
    x, y = batch()
    for model, optimizer in ((twins.model, twins.optimizer), (twins.eager, twins.eager_optimizer)):
        optimizer.zero_grad()
        squared_error(model, x, y).backward()
        optimizer.step()
    twins.train(*batch())
    assert twins.step.compilations == 1


def test_the_native_engine_is_the_default_and_moves_nothing():
    twins = Twins(mlp(), adamw)
    addresses = [x.data_ptr() for x in twins.model.parameters()]
    twins.train(*batch())
    assert "The engine 'native'" in twins.step.explain()
    assert [x.data_ptr() for x in twins.model.parameters()] == addresses


def test_xla_overwrites_the_state_where_it_lies(monkeypatch):
    twins = Twins(mlp(2048), adamw, engine="xla")
    early_view = twins.model.state_dict()["0.weight"]
    twins.train(*batch())
    tensors = [*twins.model.parameters(), *(x for state in twins.optimizer.state.values() for x in state.values())]
    addresses, fetched, from_buffer = [x.data_ptr() for x in tensors], [], host.from_buffer
    monkeypatch.setattr(host, "from_buffer", lambda buffer: fetched.append(buffer.shape) or from_buffer(buffer))
    for _ in range(3):
        twins.train(*batch())
    assert [x.data_ptr() for x in tensors] == addresses
    assert fetched == [()] * 3  # nothing but the loss came back to be copied
    assert torch.equal(early_view, twins.model[0].weight)


@pytest.mark.parametrize("engine", ["native", "xla"])
def test_parameters_that_cannot_move_are_still_updated(engine):
    model = mlp(2048)
    flat = torch.randn(2 * 2048)
    model[0].bias.data = flat[5 : 5 + 2048]
    model[0].weight.data = torch.randn(4, 2048).t()
    twins = Twins(model, lambda model: optim.SGD(model.parameters(), 1e-3), engine=engine)
    for _ in range(2):
        twins.train(*batch())
    assert torch.equal(flat[5 : 5 + 2048], model[0].bias)


def test_extras_keywords_and_a_gradient_hook():
    def loss_fn(model, data, *, scale):
        prediction = model(data["x"])
        return F.mse_loss(prediction, data["y"]) * scale, {"prediction": prediction, "note": None}

    twins = Twins(mlp(), sgd, loss_fn, before_update=lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.01))
    for scale in (2.0, 2.0, 3.0):
        twins.train(dict(zip("xy", batch(), strict=True)), scale=scale)


def test_tensors_that_the_loss_closes_over_are_live_and_trainable():
    model, teacher, gain = nn.Linear(4, 3), nn.Linear(4, 3), nn.Parameter(torch.ones(()))
    weight = model.weight

    def loss_fn(model, x):
        return F.mse_loss(model(x) * gain, teacher(x)) + weight.square().sum()

    parameters = [*model.parameters(), gain]
    step = torchlower.train_step(model, optim.SGD(parameters, 0.1), loss_fn)
    for _ in range(2):
        x = torch.randn(5, 4)
        expected = [
            p - 0.1 * g for p, g in zip(parameters, torch.autograd.grad(loss_fn(model, x), parameters), strict=True)
        ]
        step(x)
        assert_matches(parameters, expected)
        teacher.weight.data.mul_(2)
    assert teacher.weight.grad is None and gain.grad is None


def test_a_hook_on_a_gradient_and_one_after_the_step():
    model, finished = nn.Linear(4, 3), []
    optimizer, bias = sgd(model), model.bias.detach().clone()
    model.bias.register_hook(lambda grad: grad * 5)
    optimizer.register_step_post_hook(lambda *_: finished.append(model.bias.tolist()))
    torchlower.train_step(model, optimizer, lambda model, x: model(x).sum())(torch.randn(2, 4))
    assert_matches(torch.tensor(finished), (bias - 0.1 * 2 * 5)[None])


def test_a_loss_on_the_gradient_for_the_input():
    def loss_fn(model, x):
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope - 1).square().mean()

    twins = Twins(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), sgd, loss_fn)
    twins.train(torch.randn(5, 4, requires_grad=True))
    with pytest.raises(torchlower.ArgumentError, match="no gradient would flow"):
        twins.step(twins.model(torch.randn(5, 4)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_model", "shape"),
    [
        (lambda: nn.LSTM(3, 4), (2, 2, 3)),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)), (2, 4)),
        (lambda: nn.Conv2d(2, 4, 3).to(memory_format=torch.channels_last), (2, 2, 6, 6)),
    ],
    ids=["recurrent", "parametrized", "channels_last"],
)
def test_modules_that_hold_their_weights_unusually(make_model, shape):
    twins = Twins(make_model(), sgd, lambda model, x: model(x)[0].square().mean())
    for _ in range(2):
        twins.train(torch.randn(shape))
    assert twins.step.compilations == 1


def test_bf16_autocast():
    def loss_fn(model, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return F.mse_loss(model(x), y)

    twins = Twins(mlp(), sgd, loss_fn, tolerance=2**-7)  # one unit in the last place of bf16
    for _ in range(3):
        twins.train(*batch())
    assert "bf16" in str(twins.step.lower(*batch()))


def test_dropout_uses_one_fresh_mask_for_both_passes():
    model = nn.ParameterList([torch.ones(4000)])
    step = torchlower.train_step(model, sgd(model), lambda m: ((kept := F.dropout(m[0], 0.25)).sum(), kept))
    masks = []
    for _ in range(2):
        before = model[0].detach().clone()
        masks.append(step()[1] != 0)
        assert torch.equal(masks[-1], model[0] != before)
    assert abs(masks[0].float().mean() - 0.75) < 0.03 and not torch.equal(*masks)


class Lion(optim.Optimizer):
    def __init__(self, parameters, count_in_python=False):
        super().__init__(parameters, {"lr": 0.01, "beta": 0.9})
        self.count_in_python = count_in_python

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                state["mean"] = state.get("mean", torch.zeros_like(p)).lerp(p.grad, 1 - group["beta"])
                p.data.sub_(state["mean"].sign(), alpha=group["lr"])
                if self.count_in_python:
                    state["count"] = state.get("count", 0) + 1


def test_an_optimizer_of_the_users_own():
    twins = Twins(nn.Linear(4, 3), lambda model: Lion(model.parameters()))
    for _ in range(3):
        twins.train(*batch())
    assert twins.step.compilations == 2


def test_a_lowered_step_says_what_it_cannot_carry():
    def loss_fn(model, x, y):
        model.calls += 1
        return squared_error(model, x, y)

    model = nn.Linear(4, 3)
    model.calls = 0
    with pytest.warns(UserWarning, match="changes 'model.calls'"):
        torchlower.train_step(model, sgd(model), loss_fn).lower(*batch())
    with pytest.raises(torchlower.LoweringError, match="only tensors"):
        torchlower.train_step(model, Lion(model.parameters(), count_in_python=True), squared_error).lower(*batch())
    assert model.calls == 0


def test_muon_agrees_with_eager():
    def muon(model):
        return optim.Muon(model.parameters(), 0.02)

    twins = Twins(nn.Linear(4, 3, bias=False), muon, tolerance=2**-7)  # it orthogonalizes in bf16
    for _ in range(2):
        twins.train(*batch())
        for optimizer in (twins.optimizer, twins.eager_optimizer):
            optimizer.param_groups[0]["lr"] /= 2
    assert twins.step.compilations == 1


def _noise_written_to(x):
    return x * torch.rand_like(x).add_(0.5).floor_() * torch.empty_like(x).bernoulli_(0.8).mul_(2)


@pytest.mark.parametrize("route", ["train_step", "torch.compile"])
@pytest.mark.parametrize(("noise", "reentrant"), [(F.dropout, False), (_noise_written_to, True)])
def test_a_checkpoint_draws_the_same_values_again(route, noise, reentrant):
    def loss_fn(model):
        kept = [checkpoint(lambda x: noise(noise(x)), row * 1, use_reentrant=reentrant) for row in model]
        return sum(map(torch.sum, kept)), torch.stack(kept)

    model = nn.ParameterList([torch.ones(200), torch.ones(200)])
    if route == "train_step":
        _, kept = torchlower.train_step(model, optim.SGD(model.parameters(), 1.0), loss_fn, engine="interpreter")()
        gradients = 1 - torch.stack(list(model))
    else:
        loss, kept = torch.compile(loss_fn, backend="torchlower", fullgraph=True, options={"engine": "interpreter"})(
            model
        )
        gradients = torch.stack(torch.autograd.grad(loss, list(model)))
    assert set(kept.flatten().tolist()) == {0.0, 4.0} and not torch.equal(*kept)
    assert torch.equal(gradients, kept)


@pytest.mark.parametrize(
    ("make_optimizer", "loss_fn", "message"),
    [
        (adamw, lambda model, x, y: model(x), "one number"),
        (adamw, lambda model, x, y: model(x.t()).sum(), r"test_training.py:\d+"),
        (adamw, lambda model, x, y: model(x).sum() if y.sum() > 0 else 0, r"test_training.py:\d+"),
        (lambda model: optim.LBFGS(model.parameters()), squared_error, "closure"),
        (sgd, lambda model, x, y: F.embedding(x.long().abs(), model[0].weight, sparse=True).sum(), "(?i)sparse"),
    ],
)
def test_a_refused_step_changes_nothing(make_optimizer, loss_fn, message):
    model = mlp()
    optimizer, before, parameters = make_optimizer(model), copy.deepcopy(model.state_dict()), list(model.parameters())
    with pytest.raises(torchlower.LoweringError, match=message):
        torchlower.train_step(model, optimizer, loss_fn)(*batch())
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True)) and not optimizer.state
    assert_matches(model.state_dict(), before, 0)


@pytest.mark.parametrize("engine", ["native", "xla"])
def test_a_failed_assertion_keeps_donated_state(engine):
    def loss_fn(model, x, y):
        torch._assert_async(x.isfinite().all(), "the batch must be finite")
        return squared_error(model, x, y)

    twins = Twins(mlp(2048), adamw, loss_fn, engine=engine)
    twins.train(*batch())
    with pytest.raises(torchlower.ArgumentError, match="must be finite"):
        twins.step(torch.full((6, 4), torch.nan), batch()[1])
    twins.train(*batch())


class Sabotaged:
    def __init__(self, loaded, sabotage):
        self.loaded, self.sabotage = loaded, sabotage
        self.get_compiled_memory_stats = loaded.get_compiled_memory_stats

    def execute_sharded(self, buffers):
        results = self.loaded.execute_sharded(buffers)
        self.sabotage()
        return results


@pytest.fixture
def ctrl_c_raises():
    """A shell's background job starts with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_interruptions_and_engine_failures(monkeypatch, ctrl_c_raises):
    pending, construct = [], host.HostExecutable.__init__
    monkeypatch.setattr(
        host.HostExecutable,
        "__init__",
        lambda self, loaded, *rest: construct(self, Sabotaged(loaded, lambda: pending and pending.pop()()), *rest),
    )
    twins = Twins(mlp(2048), adamw, engine="xla")
    pending.append(lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        twins.train(*batch())
    twins.train(*batch())  # the interrupted step was committed whole

    pending.append(lambda: 1 / 0)
    with pytest.raises(RuntimeError, match="no longer good"):
        twins.train(*batch())
    assert twins.model[0].weight.isnan().all()
    twins.model.load_state_dict(twins.eager.state_dict())
    twins.optimizer.load_state_dict(copy.deepcopy(twins.eager_optimizer.state_dict()))
    twins.train(*batch())


@pytest.mark.parametrize("target", ["stablehlo", *slow("linalg"), "tosa"])
def test_the_lowered_step_trains(target):
    twins = Twins(mlp(), adamw)
    twins.train(*batch())
    module = twins.step.lower(*batch(), target=target)
    names = {slot.name for slot in module.signature.arguments}
    assert {"0.weight", "optimizer.state.0.weight.exp_avg", "optimizer.param_groups.0.lr", "x", "y"} <= names
    twins.step = module.compile()
    twins.train(*batch())
