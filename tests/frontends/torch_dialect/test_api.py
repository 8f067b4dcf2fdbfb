"""torch-mlir's Python API and its `opt` tool."""

import inspect
import io
import re
import subprocess
import sys

import pytest
import torch
import torch_mlir.compiler_utils
import torch_mlir.fx
from jax.extend.mlir import deserialize_portable_artifact
from jax.interpreters.mlir import make_ir_context
from torch.fx.experimental.proxy_tensor import make_fx

import torchlower
from tests.frontends.torch_dialect.peers import TO_STABLEHLO, as_module, in_torch_mlir, operators_in
from tests.helpers import assert_matches, load_text
from torchlower import compiler_utils, fx
from torchlower.cli import opt
from torchlower.compiler_utils import OutputType, TorchMlirCompilerError, lower_mlir_module
from torchlower.compiler_utils import run_pipeline_with_repro_report as run_pipeline
from torchlower.engines.engine import get_engine

TO_CONTRACT = "torchdynamo-export-to-torch-backend-pipeline"
MODEL = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 5), torch.nn.GELU())
X = torch.linspace(-2, 2, 24).view(2, 3, 4)
EXPORTED = torch.export.export(MODEL, (X,))


def run_on_xla(text, module):
    arguments, results = (
        [slot.type for slot in slots] for slots in (module.signature.arguments, module.signature.results)
    )
    return load_text(get_engine("xla"), text, "main", arguments, results)([X])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (fx.export_and_import, torch_mlir.fx.export_and_import),
        (fx.stateless_fx_import, torch_mlir.fx.stateless_fx_import),
        (lower_mlir_module, torch_mlir.compiler_utils.lower_mlir_module),
        (run_pipeline, torch_mlir.compiler_utils.run_pipeline_with_repro_report),
    ],
)
def test_same_parameters_as_torch_mlir(ours, theirs):
    def described(function):
        parameters = inspect.signature(function).parameters.values()
        return [
            (p.name, p.kind, getattr(p.default, "value", p.default))
            for p in parameters
            if p.name not in ("plain", "outline")
        ]

    assert described(ours) == described(theirs)


def test_output_type():
    assert {each.name: each.value for each in OutputType} == {
        each.name: each.value for each in torch_mlir.compiler_utils.OutputType
    }
    assert OutputType.get("Linalg_on_Tensors") is OutputType.get(OutputType.LINALG_ON_TENSORS)
    with pytest.raises(ValueError, match="STABLEHLO"):
        OutputType.get("hlo")


@pytest.mark.parametrize(("name", "advice"), [("fx_importer", "FxImporter"), ("hooks", "FxImporterHooks")])
def test_objects_of_other_classes_are_refused(name, advice):
    for function, model in ((fx.export_and_import, EXPORTED), (fx.stateless_fx_import, EXPORTED.graph_module)):
        with pytest.raises(TorchMlirCompilerError, match=f"{name}.*{advice}"):
            function(model, **{name: object()})


def test_printing_options(capsys):
    quiet = fx.export_and_import(EXPORTED, output_type="stablehlo", func_name="my func")
    assert '@"my func"' in str(quiet)
    assert capsys.readouterr() == ("", "")
    options = {"enable_graph_printing": True, "verbose": True, "enable_ir_printing": True}
    assert str(fx.export_and_import(EXPORTED, output_type="stablehlo", func_name="my func", **options)) == str(quiet)
    out, err = capsys.readouterr()
    assert re.search(r"(?s)torch\.ops\.aten\.gelu.*TorchFX IR.*Torch Backend IR.*StableHLO Backend IR", out)
    assert re.findall(r"IR Dump After (\S+)", err) == [TO_CONTRACT, "torch-backend-to-stablehlo-backend-pipeline"]


def test_stateless_import_applies_no_table(capsys):
    graph = make_fx(lambda x: torch.nn.functional.silu(x), tracing_mode="fake")(X)
    assert operators_in(fx.stateless_fx_import(graph, "raw", None, None, "f", True)) == {"aten.silu"}
    assert "torch.ops.aten.silu" in capsys.readouterr().out
    assert "aten.silu" not in operators_in(fx.stateless_fx_import(graph, "torch"))
    assert operators_in(fx.stateless_fx_import(graph, "torch", backend_legal_ops=["aten.silu"])) == {"aten.silu"}


@pytest.mark.parametrize("target", ["stablehlo", "linalg-on-tensors"])
def test_without_non_finites(target):
    model = as_module(lambda x: torch.nn.functional.max_pool1d(x, 2, padding=1).masked_fill(x[..., :3] > 1, -torch.inf))
    assert "0xFF800000" in str(fx.export_and_import(model, X, output_type=target))
    module = fx.export_and_import(model, X, output_type=target, allow_non_finites=False)
    assert "0xFF800000" not in str(module)
    assert torch.equal(module.compile()(X), model(X).nan_to_num())


def test_printing_a_module(capsys):
    module = fx.export_and_import(as_module(lambda x: x + X), X)
    assert module.operation.get_asm() == str(module)
    assert "dense_resource<__elided__>" in module.operation.get_asm(large_elements_limit=10)
    located = module.operation.get_asm(enable_debug_info=True)
    assert "test_api.py" in located
    in_torch_mlir(located)
    assert '"torch.aten.add.Tensor"(' in module.operation.get_asm(print_generic_op_form=True)
    module.dump()
    module.operation.print()
    assert capsys.readouterr() == (str(module), str(module))


@pytest.mark.parametrize("target", OutputType)
def test_bytecode(target):
    file = io.BytesIO()
    fx.export_and_import(EXPORTED, output_type=target).operation.write_bytecode(file)
    assert file.getvalue().startswith(b"ML\xefR")
    if target.value in ("raw", "torch"):
        assert "torch.aten.gelu" in str(in_torch_mlir(file.getvalue()))


@pytest.mark.parametrize("version", [None, "1.0.0"])
def test_portable_artifact(tmp_path, version):
    module = fx.export_and_import(EXPORTED, output_type="stablehlo")
    module.save_artifact(tmp_path / "m.mlirbc", version=version)
    artifact = (tmp_path / "m.mlirbc").read_bytes()
    assert f"StableHLO_v{version or ''}".encode() in artifact[:40]
    with make_ir_context() as context:
        text = str(deserialize_portable_artifact(artifact, context))
    assert_matches(run_on_xla(text, module), MODEL(X))
    with pytest.raises(TorchMlirCompilerError, match="version must be from"):
        module.save_artifact(tmp_path / "m.mlirbc", version="99.0.0")


@pytest.mark.parametrize("target", ["stablehlo", "linalg-on-tensors", "tosa"])
def test_lowering_in_place(target):
    module = fx.export_and_import(EXPORTED, output_type="torch")
    assert lower_mlir_module(False, OutputType.get(target), module) is module
    assert module.target == target
    assert_matches(module.compile()(X), MODEL(X))
    with pytest.raises(TorchMlirCompilerError, match="takes the Torch dialect"):
        compiler_utils.lower_mlir_module(False, OutputType.STABLEHLO, module)


def test_pipeline_keeps_legal_operators_to_the_end():
    module = fx.export_and_import(EXPORTED, decomposition_table={})
    options = "{backend-legal-ops=aten.flatten.using_ints,aten.linear extra-library=}"
    run_pipeline(module, f"builtin.module(func.func(torch-match-quantized-custom-ops), {TO_CONTRACT}{options})", "")
    assert operators_in(module) == {"aten.flatten.using_ints", "aten.linear", "aten.gelu"}
    run_pipeline(module, TO_STABLEHLO, "")
    assert re.findall(r'composite.*?"(aten\..*?)"', str(module)) == ["aten.flatten.using_ints", "aten.linear"]


def test_the_pipeline_for_functions_gives_the_contract():
    module, other = fx.export_and_import(EXPORTED), fx.export_and_import(EXPORTED)
    run_pipeline(module, "builtin.module(torch-function-to-torch-backend-pipeline)", "")
    run_pipeline(other, f"builtin.module({TO_CONTRACT})", "")
    assert (module.target, str(module)) == ("torch", str(other))


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (f"builtin.module({TO_CONTRACT},func.func(tidy))", "no pass or pipeline 'tidy'"),
        ("builtin.module(torch-backend-to-stablehlo-pipeline)", "did you mean 'torch-backend-to-stablehlo-backend"),
        (f"builtin.module({TO_CONTRACT}{{max-iterations=2}})", "no option 'max-iterations'"),
        (f"builtin.module({TO_CONTRACT}", "not of the form"),
        (f"builtin.module(torch-backend-to-tosa-backend-pipeline,{TO_CONTRACT})", "the module is tosa"),
    ],
)
def test_bad_pipeline_leaves_the_module_alone(pipeline, message):
    module = fx.export_and_import(EXPORTED)
    with pytest.raises(TorchMlirCompilerError, match=f"^Lowering my model: .*{message}"):
        run_pipeline(module, pipeline, "Lowering my model")
    assert module.target == "raw"


@pytest.fixture
def raw_file(tmp_path):
    path = tmp_path / "ré seau.mlir"
    text = str(fx.export_and_import(EXPORTED, decomposition_table={}))
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return str(path)


@pytest.mark.parametrize(
    "flags",
    [
        [f"-pass-pipeline={TO_STABLEHLO}"],
        ["--pass-pipeline", TO_STABLEHLO, "-mlir-disable-threading"],
        [f"--{TO_CONTRACT}=backend-legal-ops=aten.gelu", "-torch-backend-to-stablehlo-backend-pipeline"],
    ],
)
def test_opt_lowers_a_file(raw_file, capsys, flags):
    assert opt.main([*flags, raw_file]) == 0
    text = capsys.readouterr().out
    assert ("stablehlo.composite" in text) == ("gelu" in flags[0])
    assert_matches(run_on_xla(text, fx.export_and_import(EXPORTED)), MODEL(X))


def test_opt_reads_bytecode_from_a_pipe_and_prints_each_stage(tmp_path, capsys, monkeypatch):
    bytecode = io.BytesIO()
    torch_mlir.fx.export_and_import(EXPORTED).operation.write_bytecode(bytecode)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(bytecode.getvalue())))
    passes = [TO_CONTRACT, "torch-backend-to-linalg-on-tensors-backend-pipeline"]
    assert opt.main([*(f"-{name}" for name in passes), "--mlir-print-ir-after-all", "-o", str(tmp_path / "out")]) == 0
    out, err = capsys.readouterr()
    assert (out, re.findall(r"IR Dump After (\S+)", err)) == ("", passes)
    assert "linalg.matmul" in (tmp_path / "out").read_text()


def test_opt_fails_with_a_message(raw_file, tmp_path, capsys):
    other = tmp_path / "other.mlir"
    other.write_text(str(torchlower.lower(EXPORTED)))
    for words, message in (
        [["--tidy", raw_file], "'tidy'"],
        [[f"{raw_file}x"], "No such file"],
        [[f"-{TO_CONTRACT}", str(other)], "Torch"],
    ):
        assert opt.main([*words, "-o", str(tmp_path / "out")]) == 1
        assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_opt_as_a_command(raw_file):
    command = [sys.executable, "-m", "torchlower.cli.opt", "-torch-backend-to-tosa-backend-pipeline", raw_file]
    assert "tosa." in subprocess.run(command, capture_output=True, check=True, text=True).stdout
