import copy

import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan
from torch._higher_order_ops.map import map as map_rows
from torch.export import Dim

import torchlower
from tests.helpers import assert_matches, check_against_eager, gradients, slow

ENGINES = pytest.mark.parametrize("engine", ["xla", "iree"])


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(3, 3)


class Recurrent(Weighted):
    def forward(self, xs):
        def step(hidden, x):
            hidden = torch.tanh(self.cell(hidden) + x)
            return hidden, hidden * 2

        return scan(step, torch.zeros_like(xs[0]), xs, reverse=True)


class Mapped(Weighted):
    def forward(self, xs):
        return map_rows(lambda x: self.cell(x).sin(), xs)


class Branching(Weighted):
    def forward(self, xs):
        return torch.cond(xs.sum() > 0, lambda x: self.cell(x).sin(), lambda x: x * self.cell.bias, (xs,))


class Counting(Weighted):
    def forward(self, xs):
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, self.cell(x).tanh()), (torch.tensor(0), xs))[1]


class Converging(Weighted):
    def forward(self, xs):
        return torch.while_loop(lambda x: x.abs().sum() > 1, lambda x: (x * self.cell.bias,), (xs,))[0]


class Nested(Weighted):
    def forward(self, xs):
        def halve(x):
            return torch.while_loop(lambda x: x.abs().sum() > 1, lambda x: (x / 2,), (x,))[0]

        def row(x):
            return torch.cond(x.sum() > 0, lambda x: self.cell(x), halve, (x,))

        return scan(lambda total, x: (total + x.sum(), map_rows(row, x)), xs.new_zeros(()), xs)


@pytest.mark.parametrize("engine", ["xla", *slow("iree")])
@pytest.mark.parametrize("kind", [Recurrent, *slow(Nested)])
def test_loops_with_captured_weights_and_dynamic_shapes(kind, engine):
    shapes = ({0: Dim("length", min=1), 1: Dim("batch", min=1)},)
    others = (torch.randn(6, 5, 3),), (torch.randn(1, 2, 3),)
    check_against_eager(kind(), (torch.randn(4, 2, 3),), *others, engine=engine, dynamic_shapes=shapes)


def test_loops_on_tosa():
    model, xs = Converging(), torch.randn(4, 2, 3)
    module = torchlower.lower(model, xs, target="tosa")
    assert "tosa.while_loop" in str(module)
    assert_matches(module.compile()(xs), model(xs))
    check_against_eager(Recurrent(), (xs,), engine="tosa")


def summed(model, xs):
    outputs = model(xs)
    return sum(x.square().sum() for x in (outputs if isinstance(outputs, tuple) else [outputs]))


@pytest.mark.parametrize(
    ("kind", "engine"),
    [
        (Recurrent, "xla"),
        (Mapped, "xla"),
        (Branching, "xla"),
        (Counting, "xla"),
        *slow((Recurrent, "iree")),
        (Converging, "iree"),
    ],
)
def test_gradients_in_a_training_step(kind, engine):
    model, xs = kind(), torch.randn(4, 2, 3)
    expected = torch.autograd.grad(summed(model, xs), list(model.parameters()), materialize_grads=True)
    before = copy.deepcopy(list(model.parameters()))
    torchlower.train_step(model, torch.optim.SGD(model.parameters(), 1.0), summed, engine=engine)(xs)
    assert_matches([old - new for old, new in zip(before, model.parameters(), strict=True)], expected)


@pytest.mark.parametrize("kind", [Recurrent, *slow(Counting)])
def test_gradients_under_torch_compile(kind):
    model, xs = kind(), torch.randn(4, 2, 3, requires_grad=True)
    compiled = torch.compile(model, backend="torchlower", fullgraph=True)
    assert_matches(gradients(compiled, model, (xs,)), gradients(model, model, (xs,)))


def test_xla_refuses_the_gradient_of_a_loop_with_no_bound():
    model = Converging()
    with pytest.raises(torchlower.LoweringError, match="while_loop"):
        torchlower.train_step(model, torch.optim.SGD(model.parameters(), 1.0), summed, engine="xla")(torch.randn(2, 3))


@ENGINES
def test_every_pass_of_nested_loops_draws_afresh(engine):
    def noise(xs):
        def two_draws(x):
            def shift(i, _, last):
                return i + 1, last.clone(), torch.rand_like(last)

            return torch.stack(torch.while_loop(lambda i, *_: i < 2, shift, (torch.tensor(0), x, x + 1))[1:])

        return map_rows(two_draws, xs)

    xs = torch.zeros(3, 2000)
    compiled = torchlower.compile(noise, xs, engine=engine)
    draws = torch.cat([compiled(xs), compiled(xs)]).flatten(0, 1)
    assert (draws.mean(1) - 0.5).abs().max() < 0.03
    assert (torch.corrcoef(draws) - torch.eye(12)).abs().max() < 0.1


def test_associative_scan_as_one_operator():
    def running_maximum(x):
        return torch.ops.higher_order.associative_scan(lambda a, b: [torch.maximum(a, b)], [x], ())[0]

    x = torch.randn(6, 2)
    torch.testing.assert_close(torchlower.compile(running_maximum, x, engine="interpreter")(x), x.cummax(0).values)
