"""Programs that take gradients, or use the transforms of `torch.func`."""

import pytest
import torch
from torch import func, nn
from torch._higher_order_ops import associative_scan
from torch.export import Dim

import torchlower
from tests.helpers import assert_matches

ENGINE = "interpreter"


def energy(x):
    return (x.sin() * x.roll(1, -1)).sum()


def gradient_inside(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(energy(x), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), x)[0]


def backward_inside(x):
    x = x.clone().requires_grad_()
    energy(x).backward()
    return x.grad


def dual_numbers(x):
    with torch.autograd.forward_ad.dual_level():
        return tuple(torch.autograd.forward_ad.unpack_dual(torch.autograd.forward_ad.make_dual(x, x + 1).exp()))


def map_in_a_branch(x):
    return torch.cond(x.sum() > 0, lambda x: torch.vmap(torch.dot)(x, x), lambda x: x.sum(1), (x,))


def linear_recurrence(x):
    def combine(a, b):
        return a[0] * b[0], a[1] * b[0] + b[1]

    return associative_scan(combine, (x.sigmoid(), x), 1, reverse=True, combine_mode="generic")


PROGRAMS = {
    "vmap": lambda x: torch.vmap(torch.vmap(torch.outer, (0, None)), (0, None), 2)(x[None], x[0]),
    "grad": lambda x: torch.vmap(func.grad_and_value(energy))(x),
    "jacrev": lambda x: func.jacrev(lambda x: x.softmax(0))(x[0]),
    "jacfwd": lambda x: func.jacfwd(torch.tanh)(x[0]),
    "hessian": lambda x: func.hessian(energy)(x[0]),
    "jvp": lambda x: func.jvp(energy, (x,), (x + 1,)),
    "linearize": lambda x: func.linearize(torch.sin, x)[1](x),
    "vjp": lambda x: func.vjp(torch.cos, x)[1](x),
    "functionalize": lambda x: func.functionalize(lambda x: x.clone().add_(1))(x),
    "functional jacobian": lambda x: torch.autograd.functional.jacobian(torch.sin, x[0]),
    "gradient": gradient_inside,
    "backward": backward_inside,
    "dual numbers": dual_numbers,
    "branch": map_in_a_branch,
    "associative scan": linear_recurrence,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_transform_agrees_with_eager(name):
    x = torch.randn(3, 5)
    assert_matches(torchlower.compile(PROGRAMS[name], torch.zeros(3, 5), engine=ENGINE)(x), PROGRAMS[name](x))


class Field(nn.Module):
    """Gives forces, and each sample's own gradient for the weights."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 1))

    def forward(self, x):
        def loss(weights, row):
            return func.functional_call(self.layers, weights, row).sum()

        each = torch.vmap(func.grad(loss), (None, 0))(dict(self.layers.named_parameters()), x.detach())
        return torch.autograd.grad(self.layers(x).sum(), [x, self.layers[0].weight]), each


def test_gradients_of_a_model():
    model, x = Field(), torch.randn(6, 3, requires_grad=True)
    assert_matches(torchlower.compile(model, x, engine=ENGINE)(x), model(x))


@pytest.mark.parametrize("program", [gradient_inside, lambda x: torch.vmap(torch.dot)(x, x + 1)])
def test_sizes_stay_dynamic(program):
    x = torch.randn(6, 3)
    compiled = torchlower.compile(program, x[:4], dynamic_shapes=({0: Dim.DYNAMIC},), engine=ENGINE)
    assert_matches(compiled(x), program(x))


@pytest.mark.slow
def test_vmap_by_the_other_routes():
    class Rows(nn.Module):
        def forward(self, x):
            return torch.vmap(torch.dot)(x, x + 1)

    x = torch.randn(3, 5)
    assert_matches(torchlower.compile(torch.export.export(Rows(), (x,)), engine=ENGINE)(x), Rows()(x))
    assert_matches(torch.compile(PROGRAMS["grad"], backend="torchlower", fullgraph=True)(x), PROGRAMS["grad"](x))
    assert "torch.aten." in str(torchlower.fx.export_and_import(PROGRAMS["hessian"], x))


def test_backward_leaves_the_gradients_of_the_model_alone():
    layer = nn.Linear(3, 1)

    def saliency(x):
        x = x.clone().requires_grad_()
        layer(x).sum().backward()
        return x.grad

    with pytest.warns(UserWarning, match="neither reads nor writes"):
        compiled = torchlower.compile(saliency, torch.zeros(3), engine=ENGINE)
    assert layer.weight.grad is None
    assert_matches(compiled(torch.ones(3)), layer.weight[0])
