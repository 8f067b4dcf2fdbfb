import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import torchlower
from torchlower import LoweringError, fx
from torchlower.cli.main import main
from torchlower.diagnostics.reports import reporter
from torchlower.engines import xla

SECRET = 0.123456


@torch.library.custom_op("reports::mystery", mutates_args=())
def mystery(x: torch.Tensor, weight: torch.Tensor, mode: str) -> torch.Tensor:
    return x * weight


mystery.register_fake(lambda x, weight, mode: torch.empty_like(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("weight", torch.full((4,), SECRET))

    def forward(self, x):
        y = mystery(self.before(x).relu(), self.weight, 'it\'s "quoted"\n')
        return self.after(y)


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "temp é 'x'"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.delenv("TORCHLOWER_REPORTS", raising=False)
    return folder


def failure(function, *args, **kwargs):
    with pytest.raises(Exception) as caught:
        function(*args, **kwargs)
    error = getattr(caught.value, "inner_exception", caught.value)
    assert isinstance(error, LoweringError)
    return error


def reproduce(error):
    """Runs the printed command in this process, and gives the report's operators."""
    words = shlex.split(str(error).rpartition("To reproduce: ")[2])[3:]
    result = CliRunner().invoke(main, words)
    problem = error.problems[0]
    assert result.exit_code == 1
    for part in (f"stage '{error.stage}'", problem.location.operator, problem.reason[:30]):
        assert part in result.stderr
    source = Path(words[1].rpartition(":")[0]).read_text()
    return re.findall(r"= (?:without_writes\()?torch\.ops\.([\w.]+)", source)


def test_the_printed_command_reproduces_the_error_in_another_process(temporary):
    error = failure(torchlower.lower, Model(), torch.randn(2, 4), target="linalg")
    for part in ("stage 'aten'", "reports.mystery.default(float32[2, 4], float32[4])", __file__, "y = mystery("):
        assert part in str(error)
    (report,) = temporary.glob("torchlower-*/*")
    assert report.parent.stat().st_mode & 0o777 == 0o700
    assert str(SECRET)[:5] not in report.read_text()
    ran = subprocess.run(error.reproducer, shell=True, capture_output=True, text=True, cwd=temporary)
    assert ran.returncode == 1
    assert "reports.mystery.default(float32[2, 4], float32[4]): it has no rule" in ran.stderr


WAYS_IN = {
    "lower": lambda model, x: torchlower.lower(model, x, dynamic_shapes=({0: Dim("n")},), keep=["aten.relu"]),
    "compile": torchlower.compile,
    "check": torchlower.check,
    "export_and_import": lambda model, x: fx.export_and_import(model, x, output_type="tosa"),
    "stateless": lambda model, x: fx.stateless_fx_import(
        make_fx(lambda x: mystery(x.sin(), x, "a").cos(), tracing_mode="fake")(x), output_type="stablehlo"
    ),
    "torch.compile": lambda model, x: torch.compile(model.requires_grad_(False), backend="torchlower", dynamic=True)(x),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_every_way_in_reports_the_one_operator(way):
    assert reproduce(failure(WAYS_IN[way], Model(), torch.randn(2, 4))) == ["reports.mystery.default"]


def test_a_targets_refusal_is_reproduced_on_that_target():
    error = failure(torchlower.lower, lambda x: (x.sin() + 1).nonzero() * 2, torch.randn(5), target="tosa")
    assert [name for name in reproduce(error) if "assert" not in name and "sym_" not in name] == [
        "aten.nonzero.default"
    ]


def test_an_operator_that_writes():
    @torch.library.custom_op("reports::accumulate", mutates_args=("total",))
    def accumulate(x: torch.Tensor, total: torch.Tensor) -> None:
        total.add_(x)

    def function(x):
        accumulate(x, total := x.sin())
        return total

    assert reproduce(failure(torchlower.lower, function, torch.randn(3))) == ["reports.accumulate.default"]


def test_a_failure_inside_a_branch_is_lifted_out():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: mystery(x.exp(), x, "a"), lambda x: x + 1, (x,))

    assert reproduce(failure(torchlower.lower, function, torch.randn(3))) == ["reports.mystery.default"]


def test_an_engines_failure_is_searched_for(monkeypatch):
    load = xla.Xla.executable

    def picky(self, code):
        if "stablehlo.tanh" in code.text and "stablehlo.cosine" in code.text:
            raise LoweringError("XLA cannot compile the module: too hard", "engine")
        return load(self, code)

    monkeypatch.setattr(xla.Xla, "executable", picky)
    error = failure(torchlower.compile, lambda x: x.exp().sin().cos().tanh().abs() + x, torch.randn(3), engine="xla")
    assert reproduce(error) == ["aten.cos.default", "aten.tanh.default"]


def test_reports_can_be_switched_off(temporary, monkeypatch):
    monkeypatch.setenv("TORCHLOWER_REPORTS", "0")
    assert not failure(torchlower.lower, Model(), torch.randn(2, 4)).reproducer
    assert not list(temporary.glob("torchlower-*"))


def test_a_report_that_cannot_be_written_does_not_hide_the_error(monkeypatch):
    def full_disk(*_):
        raise OSError("no space left")

    monkeypatch.setattr(reporter, "write_report", full_disk)
    error = failure(torchlower.lower, Model(), torch.randn(2, 4))
    assert "mystery" in str(error)
    assert "To reproduce" not in str(error)


def test_no_command_is_printed_that_would_not_fail():
    def broken(x):
        raise ValueError("the user's own mistake")

    error = failure(torchlower.lower, torch.sin, torch.randn(3), decompositions={"aten.sin": broken})
    assert "own mistake" in str(error)
    assert not error.reproducer
