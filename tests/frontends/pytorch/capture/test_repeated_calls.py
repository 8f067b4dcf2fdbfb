import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree as pytree

from torchlower.frontends.pytorch.capture.repeated_calls import shorten_repeated_calls


def arithmetic(x):
    y = x * 2
    return y.add_(x), y * 2.5, x + x, x > 0, x.to(torch.float64), y.copy_(x), x.sum() * x, torch.frexp(x.float())


def views(x):
    y = x.clone()
    return y.reshape(-1), y[1:], y[1:][1:], y.detach(), y.unbind(0), y.transpose(0, -1) * 2, y[1:].mul_(2)


def changes_of_shape(x):
    y, out = x * 2, x.new_empty(0)
    y.unsqueeze_(0)
    return y * 2, torch.add(x, x, out=out), torch.add(x, x, out=out)


def layouts(x):
    y = x.reshape(x.shape[0], -1, 1, 1).repeat(1, 1, 2, 1)
    return y.to(torch.float16, memory_format=torch.channels_last) + 1, y.expand(-1, -1, -1, 3) * 2, y[..., :1, :] + y


def constants(x):
    c = torch.tensor(2.0)
    return x * (c * 2).item(), c.add_(1), x * c.item()


def backward(x):
    y = x.float().detach().requires_grad_()
    return torch.autograd.grad(F.layer_norm(y, y.shape[-1:]).relu().sum(), y)


def traced(function, is_shortened):
    """Each node with the layouts of its results, and how many calls PyTorch's tracer saw."""
    calls = []

    def repeating(*inputs):
        mode = proxy_tensor.get_proxy_mode()
        create_proxy = mode.tracer.create_proxy
        mode.tracer.create_proxy = lambda *args, **kwargs: calls.append(args) or create_proxy(*args, **kwargs)
        if is_shortened:
            shorten_repeated_calls(mode)
        return [function(x) for x in inputs]

    shapes = [(3, 4), (3, 4), (5, 2), (4, 1), (2, 1), (3, 4, 2)]
    inputs = [*map(torch.ones, shapes), torch.ones(4, 3).t(), torch.ones(3, 4, dtype=torch.int32)]
    graph, storages = proxy_tensor.make_fx(repeating, tracing_mode="fake")(*inputs).graph, {}

    def layout(x):
        memory = x.untyped_storage()
        return x.shape, x.stride(), x.storage_offset(), x.dtype, storages.setdefault(memory._cdata, len(storages))

    nodes = [(n.format_node(), pytree.tree_map_only(torch.Tensor, layout, n.meta.get("val"))) for n in graph.nodes]
    return nodes, len(calls)


@pytest.mark.parametrize("function", [arithmetic, views, changes_of_shape, layouts, constants, backward])
def test_the_graph_is_the_one_that_pytorch_traces(function):
    (ours, few), (theirs, many) = traced(function, True), traced(function, False)
    assert ours == theirs
    assert few < many
