"""Splits AOTAutograd's joint graph into the forward and the backward one."""

from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy

from torchlower.frontends.pytorch.capture.graphs import aten
from torchlower.frontends.pytorch.capture.keyed_dropout import draw_from, key_before


def partition(
    joint: fx.GraphModule, *args: Any, takes_any_operator: bool, **kwargs: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Random values are saved even inside a checkpoint, since the backward graph could not draw them again.

    If the engine takes any operator, those of dropout are only its key, and a minimum cut may move operators from one
    graph to the other.
    """
    for node in joint.graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        if takes_any_operator and "recompute" in node.meta:
            draw_from(node, key_before(node))
    for node in joint.graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and "recompute" in node.meta:
            for each in [node] if isinstance(node.meta.get("val"), torch.Tensor) else [node, *node.users]:
                each.meta["recompute"] = CheckpointPolicy.PREFER_SAVE
    return (min_cut_rematerialization_partition if takes_any_operator else default_partition)(joint, *args, **kwargs)
