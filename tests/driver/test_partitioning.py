"""Engines that take only some operators, and their fallbacks."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import torchlower
from tests.engines.plugins import interpreting, mlp, names_in, on_stablehlo
from tests.helpers import assert_matches, check_against_eager, gradients
from torchlower import LoweringError

DENSE = {"aten.linear", "aten.tanh"}
FALLBACKS = pytest.mark.parametrize("fallback", ["eager", "interpreter"])
X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


@torch.library.custom_op("partitioning::reversed", mutates_args=())
def without_a_rule(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy()[::-1].copy())


without_a_rule.register_fake(torch.empty_like)


def test_without_a_fallback_each_other_operator_is_named():
    interpreting(supports=DENSE)
    with pytest.raises(LoweringError, match="fallback=") as caught:
        torchlower.compile(lambda x: x.tanh().sort()[0].sin(), X, engine="mine")
    places = [(problem.location.operator, problem.location.file) for problem in caught.value.problems]
    assert places == [("aten.sort.default", __file__), ("aten.sin.default", __file__)]


@FALLBACKS
def test_branches_share_pieces(fallback):
    def program(x):
        branches = [(x * number).tanh().sin().tanh() for number in (1, 2, 3)]
        return branches, x, torch.ones(2)

    graphs = interpreting(supports=DENSE)
    fast = check_against_eager(program, (X,), engine="mine", fallback=fallback)
    assert list(map(names_in, graphs)) == [["aten.tanh"] * 3] * 2
    assert "4 pieces" in fast.explain() and "aten.sin.default: the engine 'mine' does not support it" in fast.explain()
    assert fast(X)[1].data_ptr() != X.data_ptr()


@pytest.mark.parametrize("records_gradients", [False, True])
def test_a_named_operator_stays_whole_under_torch_compile(records_gradients):
    graphs, model, x = interpreting(supports=DENSE), mlp(), torch.randn(2, 4, 8)
    with torch.set_grad_enabled(records_gradients):
        y = torch.compile(model, backend="torchlower", options={"engine": "mine"})(x)
    assert_matches(y, model(x))
    assert list(map(names_in, graphs)) == [["aten.linear", "aten.tanh", "aten.linear"]]
    if records_gradients:
        with pytest.raises(LoweringError, match="tanh_backward"):
            y.sum().backward()


@FALLBACKS
def test_the_backward_pass_falls_back(fallback):
    graphs, model = interpreting(supports=DENSE), mlp()
    compiled = torch.compile(model, backend="torchlower", options={"engine": "mine", "fallback": fallback})
    assert_matches(gradients(compiled, model, (X,)), gradients(model, model, (X,)))
    reference = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = torchlower.train_step(model, optimizer, lambda m, x: m(x).sum(), engine="mine", fallback=fallback)
    step(X)
    reference(X).sum().backward()
    assert_matches(list(model.parameters()), [p - 0.1 * p.grad for p in reference.parameters()])
    assert list(map(names_in, graphs)) == [["aten.linear", "aten.tanh", "aten.linear"]] * 2
    assert "aten.linear (2)" in step.explain()


def test_a_name_for_other_operators_is_opened_to_find_them():
    texts = on_stablehlo(supports={"aten.convolution"})
    check_against_eager(nn.Conv1d(4, 2, 3), (X[None],), engine="mine")
    assert '"aten.convolution"' in texts[0]


def test_eager_carries_an_operator_that_has_no_rule():
    def program(x):
        return without_a_rule(without_a_rule(x.sin()) + 1).cos()

    with pytest.raises(LoweringError, match="no rule"):
        torchlower.compile(program, X, engine="interpreter", fallback="xla")
    fast = check_against_eager(program, (X,), engine="interpreter", fallback="eager")
    assert "5 pieces" in fast.explain() and "no rule and no decomposition" in fast.explain()


def test_what_a_target_refuses_falls_back():
    fast = check_against_eager(lambda x: (x.sin().double() / 3).float().cos(), (X,), engine="tosa", fallback="eager")
    assert "On the engine 'tosa': aten.sin" in fast.explain() and "On eager PyTorch" in fast.explain()


@FALLBACKS
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_sizes_cross_between_pieces(fallback, is_dynamic):
    def program(x):
        flat = x.reshape(-1).tanh()
        chosen = flat[flat > 0].tanh()
        return flat.reshape(x.shape[1], x.shape[0]).tanh(), chosen * chosen.shape[0], x.shape[0] * 2, x.max().item()

    interpreting(supports=DENSE, dynamic_shapes=is_dynamic)
    shapes = ({0: Dim("rows"), 1: Dim("columns")},)
    fast, other = (
        torchlower.compile(program, X, engine="mine", fallback=fallback, dynamic_shapes=shapes),
        torch.randn(3, 5),
    )
    for x in (X, other):
        torch.testing.assert_close(fast(x), program(x))


@FALLBACKS
def test_state_writes_and_layouts_survive(fallback):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.total = nn.Linear(8, 8), nn.Buffer(torch.zeros(8))

        def forward(self, x):
            self.total += self.layer(x).sum(0)
            x.mul_(2)
            return x.t().tanh().t().view(-1), self.total.tanh()

    interpreting(supports=DENSE)
    check_against_eager(Stateful(), (X,), (X + 1,), engine="mine", fallback=fallback)


def test_eager_pieces_keep_the_weights_frozen():
    interpreting(supports={"aten.tanh"})
    model = mlp()
    fast, expected = torchlower.compile(model, X, engine="mine", fallback="eager"), model(X)
    nn.init.zeros_(model[0].weight)
    assert_matches(fast(X), expected)


def test_a_random_operator_is_drawn_once_for_its_gradient():
    interpreting(supports={"aten.dropout", "aten.scaled_dot_product_attention"})
    x = torch.ones(64, requires_grad=True)
    y = torch.compile(functional.dropout, backend="torchlower", options={"engine": "mine", "fallback": "eager"})(x)
    assert_matches(torch.autograd.grad(y.sum(), x)[0], y)
