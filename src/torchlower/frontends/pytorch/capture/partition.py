"""Splits AOTAutograd's joint graph into the forward and the backward one."""

from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy


def partition(
    joint: fx.GraphModule, *args: Any, minimum_cut: bool, **kwargs: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Random values are saved even inside a checkpoint, since the backward graph could not draw them again."""
    for node in joint.graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and "recompute" in node.meta:
            for each in [node] if isinstance(node.meta.get("val"), torch.Tensor) else [node, *node.users]:
                each.meta["recompute"] = CheckpointPolicy.PREFER_SAVE
    return (min_cut_rematerialization_partition if minimum_cut else default_partition)(joint, *args, **kwargs)
