"""What eager refuses at run time is refused too, with the user's line."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import torchlower
from tests.helpers import ENGINES, assert_matches
from torchlower import ArgumentError

X = torch.arange(12.0).reshape(3, 4)

# Each takes a tensor of three indices. Then come the least and the greatest index that eager accepts.
INDEXING = {
    "index": (lambda x, i: x[:, i], -4, 3),
    "index beside a mask": (lambda x, i: x[None, None][torch.ones(1, 1, dtype=torch.bool), i[:1]], -3, 2),
    "index_put": (lambda x, i: x.index_put((i,), x[0], accumulate=True), -3, 2),
    "index_select": (lambda x, i: x.index_select(1, i), 0, 3),
    "gather": (lambda x, i: x.gather(1, i[:, None]), 0, 3),
    "scatter": (lambda x, i: x.scatter(1, i[:, None], 5.0), 0, 3),
    "scatter_add": (lambda x, i: x.scatter_add(1, i[:, None], x), 0, 3),
    "scatter_reduce": (lambda x, i: x.scatter_reduce(1, i[:, None], x, "amax"), 0, 3),
    "index_add": (lambda x, i: x.index_add(0, i, x), 0, 2),
    "index_copy": (lambda x, i: x.index_copy(0, i[:1], x[:1]), 0, 2),
    "index_fill": (lambda x, i: x.index_fill(1, i, 9), -4, 3),
    "take": (lambda x, i: x.take(i), -12, 11),
    "put": (lambda x, i: x.put(i, x[:, 0], True), -12, 11),
    "embedding": (lambda x, i: functional.embedding(i, x), 0, 2),
    "embedding_bag": (lambda x, i: functional.embedding_bag(i[None], x), 0, 2),
    "cross_entropy": (lambda x, i: functional.cross_entropy(x, i, label_smoothing=0.1), 0, 3),
    "cross_entropy of images": (lambda x, i: functional.cross_entropy(x.t()[None, ..., None], i[None, :, None]), 0, 3),
    "multi_margin_loss": (lambda x, i: functional.multi_margin_loss(x, i), 0, 3),
    "one_hot": (lambda x, i: functional.one_hot(i, 4), 0, 3),
    "max_unpool": (lambda x, i: functional.max_unpool1d(x[:1, :3], i[None], 2), 0, 5),
}


def by_route(route, function, args, engine="interpreter", **options):
    if route == "compile":
        return torchlower.compile(function, args, engine=engine, **options)
    return torch.compile(function, backend="torchlower", options={"engine": engine, **options}, fullgraph=True)


@pytest.mark.parametrize("route", ["compile", "torch.compile"])
@pytest.mark.parametrize("name", INDEXING)
def test_the_range_is_eagers(name, route):
    function, least, greatest = INDEXING[name]
    run = by_route(route, function, (X, torch.tensor([0, 1, 2])))
    for index in (least, greatest):
        assert_matches(run(X, torch.tensor([index, 1, 2])), function(X, torch.tensor([index, 1, 2])))
    for index in (least - 1, greatest + 1):
        with pytest.raises((IndexError, RuntimeError)):
            function(X, torch.tensor([index, 1, 2]))
        with pytest.raises(ArgumentError, match=r"out of range.*test_preconditions.py:\d+"):
            run(X, torch.tensor([index, 1, 2]))


@pytest.mark.parametrize(
    "function", [torch.floor_divide, torch.remainder, torch.fmod, lambda a, b: a.div(b, rounding_mode="trunc")]
)
def test_only_an_integer_cannot_be_divided_by_zero(function):
    a, b = torch.tensor([7, -8]), torch.tensor([2, 0])
    with pytest.raises(ArgumentError, match="divided by zero"):
        torchlower.compile(function, (a, b), engine="interpreter")(a, b)
    assert_matches(
        torchlower.compile(function, (a.float(), b), engine="interpreter")(a.float(), b), function(a.float(), b)
    )


def test_an_ignored_label_is_in_range():
    labels = torch.tensor([0, -100, 3])
    run = torchlower.compile(functional.cross_entropy, (X, labels), engine="interpreter")
    assert_matches(run(X, labels), functional.cross_entropy(X, labels))


@pytest.mark.parametrize("route", ["compile", "torch.compile"])
def test_the_checks_can_be_turned_off_and_text_never_has_them(route):
    function, index = INDEXING["embedding"][0], torch.tensor([7])
    assert_matches(by_route(route, function, (X, index), check_indices=False)(X, index), X[-1:])
    assert_matches(torchlower.lower(function, (X, index)).compile()(X, index), X[-1:])


@pytest.mark.parametrize("engine", [*ENGINES, "tosa"])
def test_a_bad_label_takes_no_step(engine):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    step = torchlower.train_step(model, optimizer, lambda m, x, y: functional.cross_entropy(m(x), y), engine=engine)
    step(X, torch.tensor([0, 1, 2]))
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    with pytest.raises(ArgumentError, match=r"label is out of range for 4 classes.*test_preconditions.py"):
        step(X, torch.tensor([0, 4, 2]))
    assert_matches((model.state_dict(), optimizer.state_dict()["state"]), before, 0)


@pytest.mark.parametrize("engine", [*ENGINES, "tosa"])
def test_an_index_that_was_computed_is_checked_on_every_engine(engine):
    def program(x):
        return x[(x @ x.t())[0].long()]

    run = torchlower.compile(program, X, engine=engine)
    assert_matches(run(X / 12), program(X / 12))
    with pytest.raises(ArgumentError, match="out of range"):
        run(X)
