"""The reported cases, the users' programs and the real models, on the reference model and on IREE."""

import copy

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import torchlower
from examples.models import MODELS
from tests.helpers import assert_matches, check_against_eager, gradients, slow
from tests.models.programs import PROGRAMS
from tests.targets.tosa.harness import operators_in
from torchlower import fx
from torchlower.compiler_utils import OutputType

ENGINES = ["tosa", *slow("iree")]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_backward_graph_that_returns_none(engine):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(32, 10)

        def forward(self, x):
            return self.linear(x.view(-1, 32))

    modules = []

    def compiler(graph_module, _):
        modules.append(fx.stateless_fx_import(graph_module, output_type=OutputType.TOSA))
        return make_boxed_func(modules[-1].compile(engine=engine))

    model, x, labels = Model(), torch.randn(8, 8), torch.rand(2, 10).softmax(1)
    reference = copy.deepcopy(model)
    for run, owner in [
        (torch.compile(model, backend=aot_autograd(fw_compiler=compiler)), model),
        (reference, reference),
    ]:
        F.cross_entropy(run(x), labels).backward()
        torch.optim.Adam(owner.parameters()).step()
    assert len(modules) == 2
    assert_matches(*([(p, p.grad) for p in owner.parameters()] for owner in (model, reference)))


@pytest.mark.parametrize("engine", ENGINES)
def test_silu_backward_and_flatten(engine):
    class Model(nn.Module):
        def forward(self, grad, x):
            return torch.ops.aten.silu_backward(grad, x).flatten(1)

    for shape in [(2, 512, 1, 1), (2, 3, 4)]:
        arguments = torch.randn(shape), torch.randn(shape)
        module = fx.export_and_import(Model(), *arguments, output_type=OutputType.TOSA)
        assert_matches(module.compile(engine=engine)(*arguments), Model()(*arguments))


@pytest.mark.parametrize("name", PROGRAMS)
def test_user_programs(name):
    case = PROGRAMS[name]()
    model, args = case.model, case.args
    check_against_eager(model, args, args, engine="tosa")
    if case.has_gradients:
        reference = copy.deepcopy(model)
        compiled = torch.compile(model, backend="torchlower", options={"engine": "tosa"}, fullgraph=True)
        assert_matches(gradients(compiled, model, args), gradients(reference, reference, args))


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_user_programs_on_iree(name):
    case = PROGRAMS[name]()
    model, args = case.model, case.args
    expected = copy.deepcopy(model)(*copy.deepcopy(args))
    assert_matches(torchlower.lower(model, args, target="tosa").compile(engine="iree")(*args), expected)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["tosa", "iree"])
@pytest.mark.parametrize("name", MODELS)
def test_real_models(name, engine):
    model, inputs = MODELS[name].load(), MODELS[name].inputs()
    module = torchlower.lower(model, (), inputs, target="tosa")
    run = module.compile(engine=engine, engine_options={"level": "8k"} if engine == "tosa" else None)
    with torch.no_grad():
        assert_matches(run(**inputs), model(**inputs))
    text = str(module)
    assert "tosa_extensions = []" in text
    if name == "resnet18":
        assert operators_in(text)["transpose"] == 1
