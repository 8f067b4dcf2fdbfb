"""Lets the tensors that a forward graph saves reach the backward graph as they lie in memory.

Engines take and give contiguous tensors. So a saved tensor crosses with its axes in the order in which it was most
likely computed, and the backward graph turns it back, which is only a view. Any order gives the same values.
"""

from collections.abc import Sequence

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from torchlower.frontends.pytorch.capture.graphs import aten, outputs, placeholders

Order = list[int]  # of a tensor's axes, outermost first


def plain_views(joint: fx.Graph) -> None:
    """The minimum cut sees through neither `detach` nor `transpose`, and would save a tensor before and after."""
    for node in joint.find_nodes(op="call_function", target=aten.transpose.int):
        if axes := list(range(node.meta["val"].ndim)):
            x, a, b = node.args
            axes[a], axes[b] = axes[b], axes[a]
            with joint.inserting_before(node):
                node.replace_all_uses_with(joint.call_function(aten.permute.default, (x, axes)), propagate_meta=True)
            joint.erase_node(node)
    for node in joint.find_nodes(op="call_function", target=aten.detach.default):
        node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")
        if not node.users:
            joint.erase_node(node)


def recompute_views_of_arguments(joint: fx.Graph) -> None:
    """An argument is saved for nothing, but a view of it would be a result, and so a copy."""
    views = {node for node in placeholders(joint) if node.name.startswith("primals")}
    for node in joint.nodes:
        if getattr(node.target, "is_view", False) and node.args[0] in views and torch.is_tensor(node.meta.get("val")):
            views.add(node)
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def save_in_memory_order(forward: fx.GraphModule, backward: fx.GraphModule, visible: int) -> None:
    """The forward graph's results after the first `visible` are the backward graph's arguments of the same names."""
    results, after_convolutions = outputs(forward.graph), _orders_after_convolutions(forward.graph)
    arguments = placeholders(backward.graph)
    by_name = {argument.name: argument for argument in arguments}
    for at, node in enumerate(results[visible:], visible):
        if node.op == "placeholder" or node.name not in by_name or not isinstance(node.meta.get("val"), torch.Tensor):
            continue
        order = after_convolutions.get(node) or _traced_order(node.meta["val"])
        if order == sorted(order):
            continue
        with forward.graph.inserting_before(forward.graph.output_node()):
            results[at] = forward.graph.call_function(aten.permute.default, (node, order))
        argument = by_name[node.name]
        users = list(argument.users)
        with backward.graph.inserting_after(arguments[-1]):
            restored = backward.graph.call_function(aten.permute.default, (argument, _inverse(order)))
        for user in users:
            user.replace_input_with(argument, restored)
        with node.meta["val"].fake_mode:
            results[at].meta = {**node.meta, "val": node.meta["val"].permute(order)}
        restored.meta, argument.meta = argument.meta, dict(results[at].meta)
    forward.graph.output_node().args = (tuple(results),)
    forward.recompile()
    backward.recompile()


def _inverse(order: Sequence[int]) -> Order:
    return sorted(range(len(order)), key=order.__getitem__)


def _traced_order(example: torch.Tensor) -> Order:
    """It reads the examples of symbolic strides, since comparing them would add guards."""
    strides = [stride.node.hint if isinstance(stride, torch.SymInt) else stride for stride in example.stride()]
    axes = list(range(example.ndim))
    return sorted(axes, key=lambda axis: -strides[axis]) if all(strides) else axes


def _orders_after_convolutions(graph: fx.Graph) -> dict[fx.Node, Order]:
    """Engines compute convolutions with the channels last, whatever PyTorch traced, and what follows keeps that."""
    orders: dict[fx.Node, Order] = {}
    for node in graph.nodes:
        example = node.meta.get("val")
        example = example[0] if isinstance(example, tuple | list) and example else example
        if not isinstance(example, torch.Tensor):
            continue
        inherited = next((orders[x] for x in node.all_input_nodes if len(orders.get(x, ())) == example.ndim > 0), None)
        if node.target is aten.convolution.default:
            orders[node] = [0, *range(2, example.ndim), 1]
        elif inherited and node.target is aten.permute.default:
            orders[node] = [[axis % example.ndim for axis in node.args[1]].index(axis) for axis in inherited]
        elif inherited and node.target not in (aten.view.default, aten._unsafe_view.default, aten.bmm.default):
            orders[node] = inherited
    return orders
