"""Three failures that torch-mlir's users reported, and their kinds. Each test runs the emitted text itself."""

import copy
import re

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import get_aot_graph_name
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

from tests.helpers import assert_matches, text_runner
from torchlower import fx
from torchlower.compiler_utils import OutputType

aten = torch.ops.aten
both_targets = pytest.mark.parametrize("target", [OutputType.STABLEHLO, OutputType.LINALG_ON_TENSORS])


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class ViewThenLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 10)

    def forward(self, x):
        return self.linear(x.view(-1, 32))


@both_targets
def test_backward_graph_that_returns_none(target):
    graphs_with_none = []

    def compiler(gm, _):
        run = text_runner(fx.stateless_fx_import(gm, model_name=get_aot_graph_name(), output_type=target))
        outputs = gm.graph.output_node().args[0]
        graphs_with_none.append(None in outputs)

        def call(*args):
            results = iter(run(*args))
            return [None if output is None else next(results) for output in outputs]

        return make_boxed_func(call)

    model, x, labels = ViewThenLinear(), torch.randn(8, 8), torch.randn(2, 10).softmax(1)
    reference = copy.deepcopy(model)
    for owner, run in ((model, torch.compile(model, backend=aot_autograd(fw_compiler=compiler))), (reference,) * 2):
        optimizer = torch.optim.Adam(owner.parameters())
        nn.functional.cross_entropy(run(x), labels).backward()
        optimizer.step()
    assert graphs_with_none == [False, True]
    assert_matches([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
    assert_matches(model.state_dict(), reference.state_dict())


@both_targets
def test_none_constants_and_repeats_among_inputs_and_outputs(target):
    def function(x, nothing, count, unused):
        y = x * count
        return y, None, y, x, torch.ones(2), 7

    x, unused = torch.randn(3), torch.randn(2)
    gm = make_fx(function, tracing_mode="fake")(x, None, 3, unused)
    module = fx.stateless_fx_import(gm, output_type=target)
    assert "none" not in str(module)
    assert_matches(text_runner(module)(x, unused), [x * 3, x * 3, x, torch.ones(2), torch.tensor(7)])

    exported = fx.export_and_import(Calls(function), x, None, 3, unused, output_type=target)
    assert_matches(text_runner(exported)(x, unused), [x * 3, x * 3, x, torch.ones(2)])
    assert exported.compile()(x, None, 3, unused)[1::4] == (None, 7)


def every_backward_activation(g, x):
    return (
        aten.silu_backward(g, x),
        aten.mish_backward(g, x),
        aten.gelu_backward(g, x),
        aten.gelu_backward(g, x, approximate="tanh"),
        aten.elu_backward(g, 1.2, 0.9, 1.1, False, x),
        aten.glu_backward(g[:, :3], x, 1),
        aten.hardshrink_backward(g, x, 0.5),
        aten.hardsigmoid_backward(g, x),
        aten.hardswish_backward(g, x),
        aten.hardtanh_backward(g, x, -1, 1),
        aten.leaky_relu_backward(g, x, 0.1, False),
        aten.log_sigmoid_backward(g, x, torch.exp(-x.abs())),
        aten.logit_backward(g, x.sigmoid()),
        aten.rrelu_with_noise_backward(g, x, x, 0.1, 0.3, False, False),
        aten.sigmoid_backward(g, x),
        aten.softplus_backward(g, x, 2, 3),
        aten.softshrink_backward(g, x, 0.5),
        aten.tanh_backward(g, x),
        aten.threshold_backward(g, x, 0.2),
        aten._prelu_kernel_backward(g, x, x * 0.1),
        aten._softmax_backward_data(g, x, 1, torch.float32),
        aten._log_softmax_backward_data(g, x, 1, torch.float32),
    )


@both_targets
def test_backward_activations_called_directly(target):
    args = torch.randn(4, 6), 3 * torch.randn(4, 6)
    module = fx.export_and_import(Calls(every_backward_activation), *args, output_type=target)
    assert_matches(text_runner(module)(*args), every_backward_activation(*args), cancels="a saturated gate is 1 - 1")


@both_targets
def test_users_decomposition_that_mutates(target):
    def doubled_cosine(x):
        y = x.cos()
        y[0].mul_(2)
        y[1:] += y[1:].clone()
        return y

    x = torch.randn(3, 2)
    table = {aten.sin.default: doubled_cosine}
    module = fx.export_and_import(Calls(torch.sin), x, output_type=target, decomposition_table=table)
    assert_matches(text_runner(module)(x), [2 * x.cos()])


@both_targets
@pytest.mark.parametrize(
    ("shapes", "dynamic_axes", "types"),
    [
        ([(2, 512, 1, 1), (1, 512, 1, 1), (5, 512, 1, 1)], [0], ("?x512x1x1", "?x512")),
        ([(2, 3, 4), (1, 1, 1), (5, 2, 7)], [0, 1, 2], ("?x?x?", "?x?")),
    ],
)
def test_flatten_with_dynamic_sizes(target, shapes, dynamic_axes, types):
    spec = ({axis: Dim(f"size{axis}") for axis in dynamic_axes},)
    module = fx.export_and_import(nn.Flatten(), torch.randn(shapes[0]), output_type=target, dynamic_shapes=spec)
    head = re.search(r"func\.func @main.*", str(module))[0]
    assert tuple(re.findall(r"tensor<(\S+)xf32>", head)) == types
    run = text_runner(module)
    for shape in shapes:
        x = torch.randn(shape)
        assert_matches(run(x), [x.flatten(1)], 0)
