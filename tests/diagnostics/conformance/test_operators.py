"""Every OpInfo entry on the interpreter, and a fixed sample of them on each engine.

A new rule needs no new test: the entries that use its operator run it. `torchlower conform` runs all the samples.
"""

import fnmatch
import operator

import pytest
import torch

from torchlower.diagnostics.conformance.backends import Backend
from torchlower.diagnostics.conformance.cases import entries, takes
from torchlower.diagnostics.conformance.judging import judge
from torchlower.diagnostics.conformance.results import PASS, SKIPPED
from torchlower.frontends.pytorch.rules import registry

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLES = 2

# By entry, the start of the reason that it fails with.
KNOWN_GAPS = {
    "as_strided.partial_views": "aten.as_strided.default: it reaches memory before the tensor",
    "chalf": "the element type torch.complex32 is not supported",
    "to_sparse": "'output[0][0]' is a sparse or nested tensor",
}

# The entries whose gradients use an operator that no forward sample does.
WITH_OWN_BACKWARD = """
    *avg_pool[23]d *max_pool[23]d *.conv2d *.conv_transpose2d *.batch_norm *.layer_norm *.group_norm *.embedding*
    *.cross_entropy *.nll_loss *.multi_margin_loss *.multilabel_margin_loss *.scaled_dot_product_attention *.bilinear
    *.gelu *.relu *.silu *.mish *.softshrink *.pdist cdist sigmoid tanh softmax log_softmax select slice diagonal unfold
    masked_scatter _segment_reduce.lengths *.pad.re* *.unfold *.grid_sample *.interpolate.*
"""
ON_ENGINES = {
    ("forward", "xla"): """
        add atan2 floor_divide remainder erf cumsum argmax sort topk median searchsorted unique nonzero index_put
        scatter_reduce.amax __getitem__ as_strided matmul *.conv_transpose2d *.max_pool2d *.layer_norm *.cross_entropy
    """,
    ("gradient", "xla"): "*.conv2d *.max_pool2d *.nll_loss *.embedding_bag",
    ("dynamic", "xla"): "cumsum gather roll *.avg_pool2d *.cross_entropy",
    ("forward", "iree"): "remainder sort scatter_add *.conv2d",
    ("dynamic", "iree"): "softmax",
    ("forward", "tosa"): "atan2 cumsum argmax gather matmul *.conv2d *.avg_pool2d *.layer_norm",
}
OTHER_TYPES = {
    "int64": "bitwise_* __r[aox]* gcd lcm bincount tri[ul]_indices *.one_hot unravel_index div.* pow",
    "bool": "add sum any cummax sort index_put",
    "bfloat16": "mul sum softmax matmul *.layer_norm",
    "complex64": "view_as_real imag angle abs mul matmul istft",
}


def _named(patterns):
    return [name for name in entries() if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())]


def _runs(patterns, mode="forward", backend="interpreter", dtype="float32"):
    names = [name for name in _named(patterns) if takes(entries()[name], getattr(torch, dtype), mode == "gradient")]
    return [pytest.param(name, mode, backend, dtype, id=f"{name}-{mode}-{backend}-{dtype}") for name in names]


RUNS = [
    *_runs("*"),
    *_runs(WITH_OWN_BACKWARD, "gradient"),
    *(run for dtype, patterns in OTHER_TYPES.items() for run in _runs(patterns, dtype=dtype)),
    *(run for (mode, backend), patterns in ON_ENGINES.items() for run in _runs(patterns, mode, backend)),
]


@pytest.mark.parametrize(("name", "mode", "backend", "dtype"), RUNS)
def test_entry_agrees_with_eager(name, mode, backend, dtype):
    (result,) = judge(name, mode, dtype, [Backend(backend, portable=True)], SAMPLES)
    if result.status == SKIPPED:
        pytest.skip(result.reason)
    if name in KNOWN_GAPS:
        assert result.failed, "this passes now; take it out of KNOWN_GAPS"
        assert result.reason.startswith(KNOWN_GAPS[name])
        pytest.xfail(result.reason)
    assert result.status == PASS, result.reason


def test_every_core_aten_operator_has_a_rule_or_a_decomposition():
    """Functionalization replaces those that write."""
    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    overloads = [operator.attrgetter(name if "." in name else f"{name}.default")(torch.ops.aten) for name in names]
    core = {overload for overload in overloads if torch.Tag.core in overload.tags and not overload._schema.is_mutable}
    lowered = {*registry.RULES, *registry.DECOMPOSITIONS, *torch._decomp.decomposition_table}
    assert len(core) > 180
    assert not [overload for overload in core - lowered if not overload._can_decompose()]
