import collections
import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import torchlower
from tests.helpers import assert_matches
from torchlower import ArgumentError, LoadError
from torchlower.targets.text import Text

FORMAT_1 = Path(__file__).parent / "data" / "format-1.mlir"
Pair = collections.namedtuple("Pair", "low high")


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        y = self.linear(x)
        self.total += y.sum(0)
        return {"y": y, "total": self.total * 1, "note": None}


def reloaded(module, folder, **options):
    module.save(folder / "m.mlir")
    return torchlower.load(folder / "m.mlir", **options)


@pytest.mark.parametrize(
    ("target", "engine"),
    [("stablehlo", "xla"), ("linalg", "iree"), ("tosa", "tosa"), ("tosa", "iree"), ("torch", "iree")],
)
def test_text_signature_and_present_state_round_trip(target, engine, tmp_path):
    model, x = Counter(), torch.randn(2, 4)
    module = torchlower.lower(model, x, target=target)
    with torch.no_grad():
        model(x)
        loaded = reloaded(module, tmp_path)
        assert (str(loaded), loaded.signature, loaded.target) == (str(module), module.signature, module.target)
        assert os.listdir(tmp_path) == ["m.mlir"]
        run = loaded.compile(engine)
        for _ in range(2):
            assert_matches(run(x), model(x))


def test_the_raw_dialect_round_trips(tmp_path):
    module = torchlower.lower(torch.sin, torch.randn(3), target="raw")
    loaded = reloaded(module, tmp_path)
    assert (str(loaded), loaded.signature, loaded.target) == (str(module), module.signature, "raw")


@pytest.mark.parametrize("target", ["stablehlo", "linalg"])
def test_dynamic_sizes_keep_their_ranges_and_requirements(target, tmp_path):
    def halves(x, y):
        return x.reshape(-1, 2).sum(1), torch.cat([x, y])

    shapes = ({0: Dim.DYNAMIC}, {0: Dim("n", max=9)})
    module = torchlower.lower(halves, (torch.randn(8), torch.randn(3)), target=target, dynamic_shapes=shapes)
    loaded = reloaded(module, tmp_path)
    assert loaded.signature == module.signature
    assert loaded.signature.requirements
    run = loaded.compile()
    for args in ((torch.randn(6), torch.randn(9)), (torch.randn(12), torch.randn(1))):
        assert_matches(run(*args), halves(*args))
    with pytest.raises(ArgumentError, match="requires"):
        run(torch.randn(7), torch.randn(2))
    with pytest.raises(ArgumentError, match="n is 10"):
        run(torch.randn(6), torch.randn(10))


@pytest.mark.parametrize("weights", ["inline", "external"])
def test_functions_share_state(weights, tmp_path):
    class Reader(nn.Module):
        def __init__(self, counter):
            super().__init__()
            self.counter = counter

        def forward(self, x):
            self.counter.total *= 0.5
            return self.counter.linear(x) + self.counter.total

    model, other, x = Counter(), Counter(), torch.randn(2, 4)
    eager = {"add": model, "read": Reader(model), "other": other}
    loaded = reloaded(torchlower.lower(eager, x, weights=weights), tmp_path).compile()
    with torch.no_grad():
        for name in ("add", "other", "read", "add", "other"):
            assert_matches(loaded[name](x), eager[name](x))


def test_a_narrowed_tosa_boundary_keeps_the_callers_types(tmp_path):
    def function(i, z):
        return i * 2 + 1, z * z

    args = torch.arange(4), torch.randn(2, dtype=torch.complex64)
    run = reloaded(torchlower.lower(function, args, target="tosa"), tmp_path).compile()
    assert_matches(run(*args), function(*args))
    with pytest.raises(ArgumentError, match="does not fit"):
        run(args[0] + 2**40, args[1])


def test_a_padded_result_is_cut_to_its_size(tmp_path):
    def positives(x):
        return x[x > 0] * 2

    module = torchlower.lower(positives, torch.randn(6), dynamic_shapes=({0: Dim("n", max=64)},))
    run = reloaded(module, tmp_path).compile()
    for x in (torch.randn(9), -torch.ones(9)):
        assert_matches(run(x), positives(x))


@pytest.mark.parametrize("target", ["stablehlo", "linalg"])
def test_checks_on_data_survive(target, tmp_path):
    def logarithm(x):
        torch._assert_async((x > 0).all(), "x must be positive")
        return x.log()

    x = torch.rand(3) + 1
    run = reloaded(torchlower.lower(logarithm, x, target=target), tmp_path).compile()
    assert_matches(run(x), x.log())
    with pytest.raises(ArgumentError, match="x must be positive"):
        run(-x)


def test_containers_and_constants_round_trip(tmp_path):
    def function(pair, options, *, scale):
        values = (pair.low + pair.high * options["k"]) * scale
        return Pair(values, [None, -float("inf"), "é\n", torch.bfloat16]), values.max(0), {3: values}

    args = Pair(torch.randn(3), torch.randn(3)), {"k": torch.randn(3), "mode": "a"}
    run = reloaded(torchlower.lower(function, args, {"scale": 0.5}), tmp_path).compile()
    actual, expected = run(*args, scale=0.5), function(*args, scale=0.5)
    assert_matches(actual, expected)
    assert (actual[0].high, type(actual[1]), list(actual[2])) == (expected[0].high, type(expected[1]), [3])
    with pytest.raises(ArgumentError, match=r"fixed at 0\.5"):
        run(*args, scale=2.0)


def test_a_class_that_the_process_lacks_becomes_a_record(tmp_path):
    @dataclasses.dataclass
    class Box:
        content: torch.Tensor
        extra: torch.Tensor

    class Plain:
        def __init__(self, tensor):
            self.tensor, self.callback = tensor, print

    torch.export.register_dataclass(Box)
    box = Box(torch.randn(2), torch.randn(2))
    module = torchlower.lower(lambda box: (Box(box.content + box.extra, box.extra), Plain(box.content)), (box,))
    assert type(reloaded(module, tmp_path).compile()(box)[0]) is Box
    pytree._deregister_pytree_node(Box)
    run = torchlower.load(tmp_path / "m.mlir").compile()
    for given in (box, vars(box)):
        record, plain = run(given)
        assert_matches([record.content, record["content"], record[0]], [box.content + box.extra] * 3)
        assert torch.equal(plain.tensor, box.content)
        assert "builtin_function" in repr(plain.callback)


def test_another_process_needs_neither_the_source_nor_transformers(tmp_path):
    outputs = pytest.importorskip("transformers.modeling_outputs")
    linear, x = nn.Linear(4, 3), torch.randn(2, 4)
    module = torchlower.lower(lambda x: outputs.CausalLMOutput(logits=linear(x)), x)
    assert type(reloaded(module, tmp_path).compile()(x)) is outputs.CausalLMOutput
    program = (
        "import sys, torch, torchlower; y = torchlower.load('m.mlir').compile('xla')(torch.ones(2, 4));"
        "assert 'transformers' not in sys.modules; print(y.logits.tolist())"
    )
    printed = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout
    assert_matches(torch.tensor(json.loads(printed)), linear(torch.ones(2, 4)))


def test_a_file_of_format_1_still_runs():
    """It holds `total += x.sum(0); return {"scaled": x * [1, 2], "total": total}`, saved with a total of [10, 20]."""
    run = torchlower.load(FORMAT_1).compile()
    result = run(torch.ones(3, 2))
    assert (result["scaled"].tolist(), result["total"].tolist()) == ([[1, 2]] * 3, [13, 23])
    with pytest.raises(ArgumentError, match="batch"):
        run(torch.ones(9, 2))


def test_the_file_is_ordinary_mlir():
    from jax.extend.mlir import ir
    from jax.interpreters.mlir import make_ir_context

    with make_ir_context():
        assert ir.Module.parse(FORMAT_1.read_text()).operation.verify()


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_line_ends_marks_and_odd_paths(encoding, newline, tmp_path):
    path = tmp_path / "mon modèle (1).mlir"
    path.write_text(FORMAT_1.read_text(), encoding=encoding, newline=newline)
    loaded = torchlower.load(path)
    assert str(loaded) == str(torchlower.load(FORMAT_1))
    loaded.save(path)
    assert torchlower.load(path).signature == loaded.signature


def test_every_truncation_is_told(tmp_path):
    data, path = FORMAT_1.read_bytes().rstrip(), tmp_path / "m.mlir"
    for length in [*range(0, len(data), 23), *range(len(data) - 40, len(data))]:
        path.write_bytes(data[:length])
        with pytest.raises(LoadError, match=r"is (truncated|empty)"):
            torchlower.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.replace(b"format 1", b"format 2", 1), "format 2.*upgrade"),
        (lambda data: data.partition(b"\n")[2], "MLIR with no signature"),
        (lambda data: b"ML\xefR\x00", "bytecode"),
        (lambda data: b"\x80\x04\xff" * 9, "not a module"),
        (lambda data: data.replace(b'"float32"', b'"real"'), "damaged"),
        (lambda data: data.replace(b'"embedded":"', b'"embedded":"AAAA'), "damaged"),
        (lambda data: data.replace(b'{"target"', b"{target"), "not JSON"),
    ],
)
def test_foreign_newer_and_damaged_files(change, message, tmp_path):
    (tmp_path / "m.mlir").write_bytes(change(FORMAT_1.read_bytes()))
    with pytest.raises(LoadError, match=message):
        torchlower.load(tmp_path / "m.mlir")


@pytest.mark.parametrize("failing", [(Text, "chunks"), (safetensors.torch, "save_file")])
def test_a_failed_save_leaves_the_older_files(failing, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("no space left")

    torchlower.lower(nn.Linear(4, 3), torch.randn(4), weights="external").save(tmp_path / "m.mlir")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    module = torchlower.lower(nn.Linear(2, 2), torch.randn(2), weights="external")
    monkeypatch.setattr(*failing, full_disk)
    with pytest.raises(OSError, match="no space"):
        module.save(tmp_path / "m.mlir")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_saving_follows_a_link_and_keeps_permissions(tmp_path):
    real, link = tmp_path / "real.mlir", tmp_path / "link.mlir"
    real.touch(0o600)
    link.symlink_to(real)
    torchlower.load(FORMAT_1).save(link)
    assert link.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o600
    assert torchlower.load(real).target == "stablehlo"
