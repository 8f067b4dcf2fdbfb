"""Functions as people write them by hand, and as no importer does: numbers, lists, builtin and quantized types."""

import math

import pytest
import torch
from torch.nn import functional

import torchlower
from tests.frontends.torch_dialect.peers import read_back
from tests.frontends.torch_dialect.texts import Function, single
from tests.helpers import assert_matches
from torchlower.cli import opt

X = torch.linspace(-3, 4, 12).view(3, 4)


def run(text, *args):
    return read_back(text).compile()(*args)


@pytest.mark.parametrize(
    "name, types, to, args, result",
    [
        ("floordiv.int", "int int", "int", (-7, 2), -4),
        ("mul.float_int", "float int", "float", (1.5, 3), 4.5),
        ("ge.float", "float float", "bool", (math.nan, 1.0), False),
        ("__and__.bool", "bool bool", "bool", (True, False), False),
        ("ceil.float", "float", "int", (-2.5,), -2),
        ("sqrt.int", "int", "float", (9,), 3.0),
        ("Bool.float", "float", "bool", (0.25,), True),
        ("Int.bool", "bool", "int", (True,), 1),
        ("prim.min.int", "int int", "int", (3, -1), -1),
        ("Float.Tensor", "f32[]", "float", (torch.tensor(0.5),), 0.5),
        ("size.int", "f32[?,4] int", "int", (X, 0), 3),
    ],
)
def test_functions_of_numbers(name, types, to, args, result):
    assert run(single(name, types, to=to), *args) == (result,)


def test_a_list_of_truths_and_an_assertion():
    f = Function("bool", "bool")
    holds = f("any.bool", [*f.arguments, False], to="bool")
    f.line(f'torch.runtime.assert {holds.name}, "neither holds"')
    text = f.returning(holds)
    assert run(text, False, True) == (True,)
    with pytest.raises(torchlower.ArgumentError, match="neither holds"):
        run(text, False, False)


def test_a_loop_and_a_branch_over_numbers():
    text = """func.func @main(%n: !torch.int, %negate: !torch.bool) -> !torch.float {
      %yes = torch.constant.bool true
      %start = torch.constant.float 0.5
      %sum = torch.prim.Loop %n, %yes, init(%start) {
      ^bb0(%i: !torch.int, %so_far: !torch.float):
        %next = torch.aten.add.float_int %so_far, %i : !torch.float, !torch.int -> !torch.float
        torch.prim.Loop.condition %yes, iter(%next : !torch.float)
      } : (!torch.int, !torch.bool, !torch.float) -> !torch.float
      %signed = torch.prim.If %negate -> (!torch.float) {
        %minus = torch.aten.neg.float %sum : !torch.float -> !torch.float
        torch.prim.If.yield %minus : !torch.float
      } else {
        torch.prim.If.yield %sum : !torch.float
      }
      return %signed : !torch.float
    }"""
    assert [run(text, 5, True), run(text, 0, False)] == [(-10.5,), (0.5,)]


def test_builtin_tensors_at_the_edges():
    f = Function("tensor<3x4xf32>")
    x = f.line("torch_c.from_builtin_tensor %arg0 : tensor<3x4xf32> -> !torch.vtensor<[3,4],f32>", "f32[3,4]")
    y = f("relu", x, to="f32[3,4]")
    builtin = f.line(f"torch_c.to_builtin_tensor {y.name} : {y.type} -> tensor<3x4xf32>", "tensor<3x4xf32>")
    assert_matches(run(f.returning(builtin), X), X.relu())


def test_a_product_of_quantized_types():
    f = Function("f32[3,4]", "si8[4,2]")
    a = f("quantize_per_tensor", f.arguments[0], 0.05, 3, 12, to="qint8[3,4]")
    b = f("_make_per_tensor_quantized_tensor", f.arguments[1], 0.1, -2, to="qint8[4,2]")
    sums = f("int_repr", f("mm", a, b, to="qint32[3,2]"), to="si32[3,2]")
    y = f("dequantize.tensor", f("_make_per_tensor_quantized_tensor", sums, 0.005, 0, to="qint32[3,2]"), to="f32[3,2]")
    weight = torch.arange(-40, 40, 10, dtype=torch.int8).view(4, 2)
    assert_matches(run(f.returning(y), X, weight), (X / 0.05).round() @ (weight + 2.0) * 0.005)


@pytest.mark.parametrize(
    "text, args, truth",
    [
        (
            single("mm", "si8[3,4] si8[4,3]", to="si32[3,3]"),
            (X.char() * 30, X.T.char() * 30),
            lambda a, b: a.int() @ b.int(),
        ),
        (
            single("add.Tensor", "f16[3,4] f16[3,4]", 1, to="f32[3,4]"),
            (X.half(), X.half() / 999),
            lambda a, b: a.float() + b,
        ),
        (
            single("max_pool2d", "f32[1,3,4]", [2, 2], [1, 1], [2, 2], [1, 1], False, to="f32[1,6,7]"),
            (X[None],),
            lambda x: functional.max_pool2d(functional.pad(x, [2] * 4, value=-math.inf), 2, 1),
        ),
        (
            single(
                "__interpolate.size_list_scale_list",
                "f32[1,1,3,4]",
                [6, 5],
                None,
                "bilinear",
                False,
                None,
                False,
                to="f32[1,1,6,5]",
            ),
            (X[None, None],),
            lambda x: functional.interpolate(x, (6, 5), mode="bilinear"),
        ),
    ],
    ids=["integer product", "wider result", "wide padding", "interpolate"],
)
def test_what_the_dialect_allows_and_pytorch_does_not(text, args, truth):
    assert_matches(run(text, *args), truth(*args))


@pytest.mark.parametrize(
    "target, mark", [("linalg", "linalg.generic"), ("stablehlo", "stablehlo.tanh"), ("tosa", "tosa.tanh")]
)
def test_single_conversions_with_upstream_passes(tmp_path, capsys, target, mark):
    parts = [single("tanh", "f32[?,2]", to="f32[?,2]"), single("tanh", "f32[3]", to="f32[4]")]
    (tmp_path / "in.mlir").write_text("\n// -----\n".join(parts))
    flags = [f"-convert-torch-to-{target}", "-canonicalize", "-cse", "-split-input-file"]
    assert opt.main([str(tmp_path / "in.mlir"), *flags]) == 1
    out, err = capsys.readouterr()
    assert mark in out and "in.mlir:7" in err and "Traceback" not in err


def test_a_constant_that_was_left_out_stays_so():
    f = Function("f32[2]")
    weight = f.line(
        "torch.vtensor.literal(dense_resource<__elided__> : tensor<2xf32>) : !torch.vtensor<[2],f32>", "f32[2]"
    )
    text = str(read_back(f.returning(f("mul.Tensor", f.arguments[0], weight, to="f32[2]")), "convert-torch-to-linalg"))
    assert "arith.constant dense_resource<__elided__>" in text and "arith.mulf" in text
