"""`torchlower-import-onnx`, and `torchlower-opt` on its text and on torch-mlir's."""

import onnx
import onnx.inliner
import pytest
import torch
from click.testing import CliRunner
from torch_mlir.tools.import_onnx import __main__ as theirs

from tests.frontends.onnx.models import SUMS, classifier, expected, halving, model
from tests.frontends.torch_dialect.peers import in_torch_mlir, read_back
from tests.helpers import assert_matches
from torchlower.cli import import_onnx, opt

TO_TORCH = "torch-onnx-to-torch-backend-pipeline"


def narrow():
    proto = model(
        """net (float[3] x, bool[3] keep) => (float[3] y) {
            w = DequantizeLinear(steps, scale)
            z = com.microsoft.QuickGelu<alpha = 1.5>(w)
            y = Where(keep, x, z)
        }""",
        scale=torch.tensor(0.25),
    )
    proto.graph.initializer.append(onnx.TensorProto(name="steps", dims=[3], data_type=22, raw_data=b"\x9f\x07"))
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("z", 1, [3]))
    return proto


CASES = {
    "classifier": (classifier, (torch.randn(3, 3, 6, 6),)),
    "halving": (halving, (torch.tensor([40.0, 30, 35]),)),
    "narrow": (narrow, (torch.randn(3), torch.tensor([False, True, False]))),
}


def imported(proto, folder, tool, *flags):
    onnx.save(proto, folder / "net.onnx")
    words = [str(folder / "net.onnx"), "-o", str(folder / "net.mlir"), *flags]
    if tool == "theirs":
        theirs.main(theirs.parse_arguments(words))
    else:
        result = CliRunner().invoke(import_onnx.main, words)
        assert result.exit_code == 0, result.output
    return (folder / "net.mlir").read_text()


@pytest.mark.parametrize("tool", ["ours", "theirs"])
@pytest.mark.parametrize("name", CASES)
def test_either_tools_text_is_lowered(tmp_path, name, tool):
    make, args = CASES[name]
    proto = make()
    text = imported(onnx.inliner.inline_local_functions(proto), tmp_path, tool)
    module = read_back(text, f"builtin.module({TO_TORCH},torch-backend-to-stablehlo-backend-pipeline)")
    assert_matches(module.compile()(*args), expected(proto, *args), cancels=SUMS)


def test_torch_mlir_lowers_our_text(tmp_path):
    text = imported(classifier(), tmp_path, "ours", "--opset-version", "22", "--no-data-prop", "--keep-temps")
    assert "opset_version = 22" in text
    assert "linalg.conv" in str(in_torch_mlir(text, TO_TORCH, "torch-backend-to-linalg-on-tensors-backend-pipeline"))


def test_names_stay_text_and_survive(tmp_path, capsys):
    proto = halving()
    proto.graph.name = 'my "net"'
    proto.graph.input[0].name = proto.graph.node[4].input[2] = 'x"}\n:0'
    module = read_back(imported(proto, tmp_path, "ours"), TO_TORCH)
    assert [str(slot) for slot in module.signatures['my "net"'].arguments] == ['x"}\n:0: f32[n]']
    assert opt.main([f"--{TO_TORCH}", str(tmp_path / "net.mlir")]) == 0
    assert "torch.prim.Loop" in capsys.readouterr().out


def test_a_damaged_file_is_a_message(tmp_path):
    (tmp_path / "net.onnx").write_bytes(b"\xff" * 9)
    result = CliRunner().invoke(import_onnx.main, [str(tmp_path / "net.onnx"), "-o", str(tmp_path / "net.mlir")])
    assert result.exit_code == 1 and "is damaged" in result.output and not (tmp_path / "net.mlir").exists()
