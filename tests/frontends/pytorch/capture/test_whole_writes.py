import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.helpers import assert_matches, interpreted
from torchlower.frontends.pytorch.capture import functionalize
from torchlower.frontends.pytorch.capture.graphs import plain_graph
from torchlower.frontends.pytorch.capture.whole_writes import WITHOUT_WRITE


def chain(x, y):
    z = x * 2
    before = z + 1
    z.mul_(y).add_(y, alpha=2).clamp_(max=1.0)
    return before, z


def views_between_writes(x, y):
    z = x * 2
    first = z.t().sum(0)
    z.addcmul_(x, y, value=3)
    second = z.view(-1).cumsum(0)
    z.lerp_(y, 0.25)
    return first, second, z.t()


def write_through_the_only_view(x, y):
    return (x @ y).view(-1).relu_()


def written_operand(x, y):
    a, b = x * 2, y * 2
    a.add_(b)
    b.copy_(a)
    a.neg_()
    return a, b.mul_(b)


def view_outlives_write(x, y):
    z = x * 2
    row = z[0]
    z.add_(y)
    return row * 1, z


def base_outlives_write(x, y):
    z = x * 2
    z.view(-1).add_(1)
    return z + y


def returned_view(x, y):
    z = x * 2
    flat = z.view(-1)
    return flat, z.sub_(y)


def sibling_after_write(x, y):
    z = x * 2
    whole, again = z.split(3)[0], z.view(3, 3)
    whole.mul_(y)
    return again + 1


def wider_operand(x, y):
    return (x * 2).add_(y.double())


def wider_operand_of_rank_0(x, y):
    return x.sum().mul_(y.double().sum())


DIRECT = [chain, views_between_writes, write_through_the_only_view, written_operand]
REPLAYED = [
    view_outlives_write,
    base_outlives_write,
    returned_view,
    sibling_after_write,
    wider_operand,
    wider_operand_of_rank_0,
]


@pytest.mark.parametrize("function", DIRECT + REPLAYED)
def test_writes_match_eager_and_only_those_that_a_view_may_see_are_replayed(function):
    x, y = torch.randn(3, 3), torch.randn(3, 3)
    assert_matches(interpreted(function, x, y), function(x, y))
    replayed, direct = functionalize._affected(plain_graph(make_fx(function, tracing_mode="fake")(x, y)))
    assert (bool(direct), bool(replayed)) == (function in DIRECT, function in REPLAYED)


def test_each_operator_takes_the_arguments_of_its_in_place_form():
    def arguments(operator):
        return [(x.name, str(x.type), x.default_value, x.kwarg_only) for x in operator._schema.arguments]

    assert {a: arguments(a) for a in WITHOUT_WRITE} == {a: arguments(b) for a, b in WITHOUT_WRITE.items()}
