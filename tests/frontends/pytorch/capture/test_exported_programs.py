"""Programs that PyTorch has traced already."""

import pytest
import torch
from torch.export import Dim

import torchlower
from tests.helpers import assert_matches

ENGINE = "interpreter"


class Branching(torch.nn.Module):
    def forward(self, x, *others):
        rows, limit = x.shape[0], others[0]["limit"].shape[0]
        return x + 1 if rows % 3 != 0 and max(rows, 5) * 2 < limit else x - 1


@pytest.mark.parametrize("strict", [False, True])
def test_loaded_program_keeps_its_guards(strict, tmp_path):
    def arguments(rows, limit):
        return torch.zeros(rows), {"limit": torch.zeros(limit)}

    shapes = ({0: Dim.AUTO}, ({"limit": {0: Dim.AUTO}},))
    exported = torch.export.export(Branching(), arguments(4, 20), dynamic_shapes=shapes, strict=strict)
    torch.export.save(exported, tmp_path / "branching.pt2")
    compiled = torchlower.compile(torch.export.load(tmp_path / "branching.pt2"), engine=ENGINE)
    assert compiled(*arguments(7, 15)).tolist() == [1] * 7
    for sizes in ((6, 20), (7, 14)):
        with pytest.raises(torchlower.ArgumentError, match="traced under an assumption"):
            compiled(*arguments(*sizes))


@torch.compiler.nested_compile_region
def block(x, scale):
    torch.ops.aten._print("in a block")
    return x.tanh() * scale, x.sum()


class Regions(torch.nn.Module):
    def forward(self, x):
        y, total = block(x, 2)
        torch._higher_order_ops.print("so far {}", total)
        return block(y + total, 2)


@pytest.mark.parametrize("route", ["module", "strict", "functional", "torch.compile"])
def test_regions_are_inlined_and_prints_left_out(route):
    model, x = Regions(), torch.randn(4)
    with pytest.warns(UserWarning, match="leaves out what it prints"):
        if route == "torch.compile":
            actual = torch.compile(model, backend="torchlower", options={"engine": ENGINE}, fullgraph=True)(x)
        else:
            program = model if route == "module" else torch.export.export(model, (x,), strict=route == "strict")
            program = program.run_decompositions({}) if route == "functional" else program
            actual = torchlower.compile(program, () if route != "module" else x, engine=ENGINE)(x)
    assert_matches(actual, model(x))


def test_nested_tensor_is_refused_by_name():
    x = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(1, 4)], layout=torch.jagged)
    with pytest.raises(Exception, match=r"LoweringError.*nested tensors do not lower"):
        torch.compile(torch.sin, backend="torchlower")(x)


@torch.library.custom_op("exported_tests::report", mutates_args=())
def report(x: torch.Tensor) -> None:
    print(x)


report.register_fake(lambda x: None)


def test_custom_operator_that_only_prints_is_left_out():
    with pytest.warns(UserWarning, match="leaves out exported_tests.report"):
        compiled = torchlower.compile(lambda x: (report(x), x + 1)[1], torch.zeros(1), engine=ENGINE)
    assert compiled(torch.ones(1)).tolist() == [2]
