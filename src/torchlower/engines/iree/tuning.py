"""Rewrites that make a graph faster on IREE, and the state that it can update in place."""

from collections.abc import Mapping, Sequence

from torchlower.engines.donation import window_writes
from torchlower.engines.engine import Job
from torchlower.ir import DType, Graph, Node, Value
from torchlower.passes import convolution
from torchlower.passes.checks import has_assertions
from torchlower.passes.fold_affine import fold_affine
from torchlower.passes.inline import inline_all_composites
from torchlower.passes.layout import channels_last
from torchlower.passes.pipeline import Pass, Pipeline
from torchlower.passes.quantized import lower_quantized
from torchlower.passes.simplify import fold_weights
from torchlower.passes.weight_layout import contract_weights_last


def pipeline(job: Job) -> Pipeline:
    operands = [operand for node in job.graph.walk() if node.op == "conv" for operand in node.operands]
    is_plain = operands and all(x.type.is_static and x.dtype is DType.F32 for x in operands)
    as_products = Pass.of_rules("choose_convolutions", convolution.depthwise_as_shifts, convolution.patches_as_dot)
    for_images: Pipeline = [channels_last, as_products, fold_weights]
    return [
        lower_quantized,
        inline_all_composites,
        fold_weights,
        fold_affine,
        *(for_images if is_plain else []),
        contract_weights_last,
    ]


def windowed_updates(graph: Graph, updates: Mapping[int, int]) -> dict[int, int]:
    """The state that IREE can safely write in place: a call replaces windows of it, and reads only the new value.

    IREE does not order such a write after other uses of the old value, and cannot undo it when an assertion fails.
    """
    if not updates or has_assertions(graph):
        return {}
    users = graph.users()

    def is_safe(argument: int, result: int) -> bool:
        writes = window_writes(graph.arguments[argument], graph.results[result])
        return bool(writes) and all(_only_feeds(write.operands[0], write, users) for write in writes)

    return {argument: result for argument, result in updates.items() if is_safe(argument, result)}


def _only_feeds(old: Value, write: Node, users: Mapping[Value, Sequence[Node | None]]) -> bool:
    """Whether the only other use of the old value is to choose between the old window and the new one."""
    choice = write.operands[1].produced_by("select")
    return all(
        user is write or (choice and user and user.op == "dynamic_slice" and users[user.result] == [choice])
        for user in users[old]
    )
