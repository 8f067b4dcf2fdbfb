"""`keep`, `decompositions`, and torch-mlir's `backend_legal_ops` and `decomposition_table`."""

import re

import pytest
import torch
import torch.nn.functional as F

import torchlower
from tests.frontends.torch_dialect.peers import as_module, in_torch_mlir, operators_in
from tests.helpers import assert_matches
from torchlower import fx
from torchlower.compiler_utils import OutputType
from torchlower.extras.fx_decomp_util import get_decomposition_table

aten = torch.ops.aten
MODEL = as_module(lambda x: F.silu(F.gelu(x.flatten(1), approximate="tanh")))
X = torch.linspace(-2, 2, 24).view(2, 3, 4)


@pytest.mark.parametrize("target", ["raw", "torch"])
def test_kept_operator_is_itself_in_the_torch_dialect(target):
    plain = operators_in(fx.export_and_import(MODEL, X, output_type=target))
    assert "aten.view" in plain
    assert not plain & {"aten.flatten.using_ints", "aten.silu"}
    module = fx.export_and_import(
        MODEL, X, output_type=target, backend_legal_ops=["aten.flatten.using_ints", "aten.silu"]
    )
    assert operators_in(module) == {"aten.flatten.using_ints", "aten.gelu", "aten.silu"}
    in_torch_mlir(module)


@pytest.mark.parametrize("name", [aten.gelu, aten.gelu.default, "aten.gelu", "torch.aten.gelu"])
def test_kept_operator_is_a_composite_in_stablehlo(name):
    module = torchlower.lower(MODEL, X, keep=[name])
    assert re.search(r'stablehlo\.composite.*name = "aten\.gelu".*approximate = "tanh"', str(module))


@pytest.mark.parametrize(
    ("target", "mark"),
    [("stablehlo", r'composite.*"aten\.{}"'), ("linalg", r"func\.func private @\"?aten\.{}"), ("tosa", None)],
)
def test_kept_operators_run(target, mark):
    module = torchlower.lower(MODEL, X, target=target, keep=["aten.flatten.using_ints", "aten.silu"])
    for name in ("flatten.using_ints", "silu") if mark else ():
        assert re.search(mark.format(name), str(module))
    assert_matches(module.compile()(X), MODEL(X))


@pytest.mark.parametrize("target", ["torch", "stablehlo"])
def test_operator_is_kept_where_the_model_reaches_it_through_another(target):
    model = torch.nn.Sequential(torch.nn.Conv1d(3, 2, 1), torch.nn.LayerNorm(4), torch.nn.Softmax(1))
    kept = ["aten.convolution", "aten.native_layer_norm", "aten._softmax"]
    module = torchlower.lower(model, X, target=target, keep=kept)
    assert all(name in str(module) for name in kept)
    assert_matches(module.compile()(X), model(X))


@pytest.mark.parametrize("target", [each.value for each in OutputType])
def test_misspelt_name_suggests_the_nearest(target):
    with pytest.raises(torchlower.LoweringError, match=r"did you mean 'aten\.flatten\.using_ints'"):
        fx.export_and_import(MODEL, X, output_type=target, backend_legal_ops=["aten.flaten.using_ints"])


def test_empty_table_decomposes_nothing():
    module = fx.export_and_import(MODEL, X, decomposition_table={})
    assert operators_in(module) == {"aten.flatten.using_ints", "aten.gelu", "aten.silu"}


def test_table_replaces_the_default_and_decompositions_add_to_it():
    own = {aten.gelu.default: lambda x, approximate: x.clone().relu_()}
    replaced = operators_in(fx.export_and_import(MODEL, X, decomposition_table=own))
    added = operators_in(torchlower.lower(MODEL, X, target="raw", decompositions=own))
    assert {"aten.relu", "aten.silu", "aten.flatten.using_ints"} <= replaced
    assert {"aten.relu", "aten.sigmoid", "aten.view"} <= added
    assert "aten.gelu" not in replaced | added


@pytest.mark.parametrize("target", ["torch", "stablehlo"])
def test_changed_copy_of_the_default_table(target):
    table = get_decomposition_table()
    default, same = (fx.export_and_import(MODEL, X, output_type=target, decomposition_table=t) for t in (None, table))
    assert str(same) == str(default)
    del table[aten.addmm.default if aten.addmm.default in table else aten.silu.default]
    table[aten.gelu.default] = lambda x, approximate: x * 2
    module = fx.export_and_import(MODEL, X, output_type=target, decomposition_table=table)
    assert_matches(module.compile()(X), F.silu(X.flatten(1) * 2))
    assert aten.gelu.default not in get_decomposition_table()


def test_default_table_suits_pytorchs_own_export():
    model = as_module(lambda x: F.scaled_dot_product_attention(x, x, F.silu(x)))
    program = torch.export.export(model, (X[None],)).run_decompositions(get_decomposition_table())
    assert_matches(program.module()(X[None]), model(X[None]))
