import itertools
import re

import pytest
import torch
from torch import nn
from torch.export import Dim

import torchlower
from tests.helpers import assert_matches, check_against_eager, text_runner
from torchlower import extend
from torchlower.extend import ops

_numbers = itertools.count()


def new_soft_cap():
    """Registrations last, so each test gets an operator of its own."""

    @torch.library.custom_op(f"extending::soft_cap{next(_numbers)}", mutates_args=())
    def soft_cap(x: torch.Tensor, limit: float = 2.0) -> torch.Tensor:
        return torch.from_numpy(x.numpy() / limit).tanh() * limit

    soft_cap.register_fake(lambda x, limit=2.0: torch.empty_like(x))
    return soft_cap


def new_accumulate():
    @torch.library.custom_op(f"extending::accumulate{next(_numbers)}", mutates_args=["total"])
    def accumulate(x: torch.Tensor, total: torch.Tensor, *, scale: float) -> torch.Tensor:
        total.numpy()[...] += x.numpy() * scale
        return total * 2

    accumulate.register_fake(lambda x, total, *, scale: torch.empty_like(total))
    return accumulate


class Accumulating(nn.Module):
    def __init__(self, accumulate):
        super().__init__()
        self.accumulate = lambda *args: accumulate(*args, scale=0.5)
        self.register_buffer("totals", torch.ones(2, 3))

    def forward(self, x):
        before = self.totals.sum()
        return self.accumulate(x, self.totals[1]) + self.totals.sum() * before


def test_an_unknown_operator_is_refused_by_name():
    soft_cap = new_soft_cap()
    for model in (Accumulating(new_accumulate()), lambda x: soft_cap(x)):
        with pytest.raises(torchlower.LoweringError, match=r"(?s)extending\.\w+.*test_extend.py:\d+"):
            torchlower.lower(model, torch.randn(3))


@pytest.mark.parametrize("how", ["decomposition", "rule"])
def test_a_pure_operator(how):
    soft_cap, tanh = new_soft_cap(), torch.tanh if how == "decomposition" else ops.tanh
    getattr(extend, how)(soft_cap)(lambda x, limit=2.0: tanh(x / limit) * limit)
    check_against_eager(lambda x: soft_cap(x) + soft_cap(x, 0.5), (torch.randn(3),))


@pytest.mark.parametrize(("how", "engine"), [("decomposition", "xla"), ("rule", "iree"), ("keyword", "xla")])
def test_an_operator_that_writes(how, engine):
    accumulate, options = new_accumulate(), {}
    if how == "rule":
        extend.rule(accumulate)(lambda x, total, *, scale: ((new := total + x * scale) * 2, new))
    else:
        register = (
            extend.decomposition(accumulate) if how == "decomposition" else lambda f: options.update({accumulate: f})
        )
        register(lambda x, total, *, scale: total.add_(x * scale) * 2)
    x = torch.randn(3)
    check_against_eager(Accumulating(accumulate), (x,), (x,), engine=engine, decompositions=options)


def test_an_operator_that_writes_under_torch_compile():
    accumulate = new_accumulate()
    extend.decomposition(accumulate)(lambda x, total, *, scale: total.add_(x * scale) * 2)
    model, reference, x = Accumulating(accumulate), Accumulating(accumulate), torch.randn(3)
    assert_matches(torch.compile(model, backend="torchlower", fullgraph=True)(x), reference(x))
    assert_matches(model.totals, reference.totals)


def test_an_operator_that_only_writes_a_list():
    @torch.library.custom_op("extending::double_all", mutates_args=["xs"])
    def double_all(xs: list[torch.Tensor]) -> None:
        for x in xs:
            x.mul_(2)

    extend.rule(double_all)(lambda xs: [x * 2 for x in xs])
    check_against_eager(lambda a, b: (double_all([a, b]), a.sum() + b)[1], (torch.randn(2), torch.randn(3)))


def test_a_rule_with_the_wrong_result_is_refused():
    soft_cap = new_soft_cap()
    extend.rule(soft_cap)(lambda x, limit: ops.reduce_sum(x, 0))
    with pytest.raises(torchlower.LoweringError, match="in place of"):
        torchlower.lower(lambda x: soft_cap(x), torch.randn(3))


def test_custom_calls():
    accumulate = new_accumulate()
    extend.custom_call(accumulate, 'my "kernel"')
    model, x = Accumulating(accumulate), torch.randn(3)
    (call,) = (line for line in str(torchlower.lower(model, x)).splitlines() if "custom_call" in line)
    assert r"my \22kernel\22" in call and "scale = " in call and "-> (tensor<3xf32>, tensor<3xf32>)" in call
    assert r'func.func private @"my \22kernel\22"' in str(torchlower.lower(model, x, target="linalg"))


@extend.composite("tests.gate")
class Gate(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


@extend.composite("tests.block")
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.gate = nn.Linear(4, 8), Gate()

    def forward(self, x):
        a, b = self.project(x).relu_().view(x.shape[0], 2, 4).unbind(1)
        return self.gate(a) + b, a.mean()


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        x, first = self.block(x.cos())
        x, second = self.block(x)
        return x.exp() * first + second


def test_each_call_of_a_marked_module_is_one_composite():
    model, x = Stack(), torch.randn(3, 4)
    module = torchlower.lower(model, x)
    main = str(module).split("func.func private")[0]
    assert main.count('name = "tests.block"') == 2 and "dot_general" not in main and "exponential" in main
    assert re.search(r": \(tensor<3x4xf32>, tensor<8x4xf32>, tensor<8xf32>\) -> \(tensor<3x4xf32>, tensor<f32>\)", main)
    assert str(module).count('name = "tests.gate"') == 2
    assert_matches(text_runner(module)(x), model(x))


@pytest.mark.parametrize("target", ["stablehlo", "linalg"])
def test_composites_with_dynamic_shapes(target):
    model, x = Stack(), torch.randn(5, 4)
    module = torchlower.lower(model, torch.randn(3, 4), target=target, dynamic_shapes=({0: Dim("batch")},))
    assert len(re.findall(r"func.func private @\"?tests.block", str(module))) == 2
    assert_matches(text_runner(module)(x), model(x))


@pytest.mark.parametrize(
    "register",
    [
        lambda: extend.composite("no_prefix"),
        lambda: extend.composite("tests.function")(print),
        lambda: extend.rule(torch.ops.aten.add_),
        lambda: extend.custom_call(new_soft_cap(), ""),
    ],
)
def test_bad_registrations(register):
    with pytest.raises(torchlower.ArgumentError):
        register()
