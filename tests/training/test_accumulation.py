"""`accumulate=n`, against the eager loop that divides each loss by the size of its group."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import torchlower
from tests.helpers import assert_matches, slow
from tests.training.test_training import Mixed, adamw, batch, mlp, sgd, squared_error


class Groups:
    def __init__(self, model, make_optimizer, loss_fn=squared_error, **options):
        self.model, self.eager = model, copy.deepcopy(model)
        self.optimizer, self.eager_optimizer = make_optimizer(self.model), make_optimizer(self.eager)
        self.step = torchlower.train_step(model, self.optimizer, loss_fn, **options)
        self.loss_fn, self.options = loss_fn, options

    def train(self, *batches):
        """One group, which is flushed if it is short."""
        self.eager.zero_grad()
        for count, each in enumerate(batches, 1):
            loss = self.loss_fn(self.eager, *each)
            (loss / len(batches)).backward()
            assert_matches(self.step(*each), loss)
            assert self.step.updated == (count == self.options["accumulate"])
        assert self.step.flush() == (len(batches) < self.options["accumulate"]) == self.step.updated
        self.options.get("before_update", id)(self.eager)
        if "max_grad_norm" in self.options:
            nn.utils.clip_grad_norm_(self.eager.parameters(), self.options["max_grad_norm"])
        self.eager_optimizer.step()
        self.compare()

    def compare(self):
        assert_matches(self.model.state_dict(), self.eager.state_dict(), cancels="a weight near 0 moves as far as any")
        ours, theirs = (o.state_dict()["state"] for o in (self.optimizer, self.eager_optimizer))
        assert ours.keys() == theirs.keys()
        assert_matches([[ours[i][key] for key in state] for i, state in theirs.items()], theirs)


@pytest.mark.parametrize("engine", ["native", "xla", *slow("iree")])
def test_clipping_a_schedule_and_a_short_last_group_take_two_programs(engine):
    def clip_values(model):
        nn.utils.clip_grad_value_(model.parameters(), 0.2)

    groups = Groups(Mixed(), adamw, accumulate=3, max_grad_norm=0.3, before_update=clip_values, engine=engine)
    schedules = [optim.lr_scheduler.StepLR(o, 1, 0.5) for o in (groups.optimizer, groups.eager_optimizer)]
    with warnings.catch_warnings(action="error", category=UserWarning):
        for count in (3, 3, 2, 3, 1):
            groups.train(*(batch() for _ in range(count)))
            for schedule in schedules:
                schedule.step()
    assert groups.step.compilations == 2
    assert all(p.grad is None for p in groups.model.parameters())
    assert groups.step.explain().count(f"The engine '{engine}'") == 2


def test_a_schedule_may_count_calls():
    model = mlp()
    optimizer, finished = sgd(model), []
    optimizer.register_step_post_hook(lambda *_: finished.append(optimizer.param_groups[0]["lr"]))
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = torchlower.train_step(model, optimizer, squared_error, accumulate=2, engine="interpreter")
    with warnings.catch_warnings(action="error", category=UserWarning):
        for _ in range(4):
            step(*batch())
            schedule.step()
    assert finished == [0.1 / 2, 0.1 / 8]


def test_batches_of_several_shapes_and_parameters_that_only_some_reach():
    def loss_fn(model, head, x, y):
        return F.mse_loss(model[head](x), y)

    groups = Groups(nn.ModuleList(nn.Linear(4, 3) for _ in range(3)), adamw, loss_fn, accumulate=2)
    groups.train((0, *batch(2)), (0, *batch(5)))
    assert len(groups.optimizer.state) == 2
    groups.train((1, *batch(2)), (0, *batch(5)))
    groups.train((1, *batch(2)), (1, *batch(2)))
    assert len(groups.optimizer.state) == 4


def test_hooks_see_what_they_see_in_eager():
    groups = Groups(nn.Linear(4, 3), sgd, accumulate=2, engine="interpreter")
    for model in (groups.model, groups.eager):
        model.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        model.bias.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad.tanh() / 2))
    for _ in range(2):
        groups.train(batch(), batch())


def test_what_the_loss_keeps_reaches_before_update():
    def loss_fn(model, x, y):
        model.exact = model.weight.data
        model.weight.data = model.exact.sign()
        return squared_error(model, x, y)

    def restore(model):
        model.weight.data = model.exact

    groups = Groups(nn.Linear(4, 3), sgd, loss_fn, accumulate=2, before_update=restore, engine="interpreter")
    x, y = batch()
    groups.step(x, y)
    groups.step.flush()
    loss_fn(groups.eager, x, y).backward()
    restore(groups.eager)
    groups.eager_optimizer.step()
    groups.compare()


def test_a_group_survives_a_change_to_the_model():
    groups = Groups(mlp(), adamw, accumulate=2, engine="interpreter")
    for at, each in enumerate([batch(), batch(dtype=torch.float64)]):
        for model in (groups.model, groups.eager) if at else ():
            model.double()[0].requires_grad_(False)
        groups.step(*each)
        (squared_error(groups.eager, *each) / 2).backward()
    groups.eager_optimizer.step()
    assert_matches(groups.model.float().state_dict(), groups.eager.float().state_dict())


def test_a_failed_call_is_not_counted_and_a_failed_update_drops_its_group():
    def loss_fn(model, x, y):
        torch._assert_async(x.isfinite().all(), "the batch must be finite")
        return squared_error(model, x, y)

    def check(model):
        torch._assert_async(model[0].weight.grad.isfinite().all(), "the gradient must be finite")

    groups = Groups(mlp(), adamw, loss_fn, accumulate=2, before_update=check)
    x, y = batch()
    with pytest.raises(torchlower.ArgumentError, match="batch must be finite"):
        groups.step(x * torch.nan, y)
    groups.train(batch(), batch())
    groups.step(x, y * torch.nan)
    with pytest.raises(torchlower.ArgumentError, match="gradient must be finite"):
        groups.step(x, y)
    assert not groups.step.updated
    groups.train(batch(), batch())
    assert groups.step.compilations == 2


def test_without_accumulation_every_call_updates():
    groups = Groups(mlp(), sgd, accumulate=1, engine="interpreter")
    groups.train(batch())
    assert groups.step.compilations == 1


def test_refusals():
    model = mlp()
    for count in (0, 2.0, True):
        with pytest.raises(torchlower.ArgumentError, match="positive integer"):
            torchlower.train_step(model, sgd(model), squared_error, accumulate=count)
    with pytest.raises(torchlower.LoweringError, match="always updates"):
        torchlower.train_step(model, sgd(model), squared_error, accumulate=2).lower(*batch())

    def clearing(model, x):
        model.zero_grad()
        return model[0](x).sum()

    with pytest.raises(torchlower.LoweringError, match=r"clears the gradient of '2\.weight'"):
        torchlower.train_step(model, sgd(model), clearing, accumulate=2)(batch()[0])

    table = nn.Embedding(5, 3, sparse=True)
    with pytest.raises(torchlower.LoweringError, match="gradient is sparse"):
        torchlower.train_step(table, sgd(table), lambda m, x: m(x).sum(), accumulate=2)(torch.tensor([1]))

    gain = torch.ones((), requires_grad=True)
    step = torchlower.train_step(
        model, sgd(model), lambda m, x: m(x).sum() * gain, accumulate=2, before_update=lambda _: gain.sub_(gain.grad)
    )
    step(batch()[0])
    with pytest.raises(torchlower.LoweringError, match="only theirs are kept"):
        step.flush()
