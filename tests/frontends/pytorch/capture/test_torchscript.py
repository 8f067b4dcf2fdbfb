"""TorchScript modules and functions: scripted, traced, frozen or loaded."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim

import torchlower
from tests.helpers import assert_matches, slow_except

ENGINE = "interpreter"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(True), nn.MaxPool2d(2))
        self.attention, self.recurrent = nn.MultiheadAttention(2, 1, batch_first=True), nn.GRU(2, 3, batch_first=True)

    def forward(self, image):
        x = nn.functional.interpolate(self.features(image), scale_factor=2.0)
        x = x.view(x.size(0), 2, x.size(2) * x.size(3)).transpose(1, 2)
        x = self.recurrent(self.attention(x, x, x)[0])[0]
        parts = [part.to(torch.float64).sum(1) for part in x.chunk(2, 1)]
        return torch.cat(parts, 1) / x.size(1) + torch.ones(6, dtype=x.dtype), x[:, -1]


def reloaded(script, folder):
    script.save(folder / "model.pt")
    return torch.jit.load(folder / "model.pt")


def calling(script):
    return lambda x: script(x)


FORMS = {
    "scripted": lambda model, x, _: torch.jit.script(model),
    "traced": lambda model, x, _: torch.jit.trace(model, x),
    "frozen": lambda model, x, _: torch.jit.freeze(torch.jit.trace(model, x)),
    "loaded": lambda model, x, folder: reloaded(torch.jit.script(model), folder),
    "inside a function": lambda model, x, _: calling(torch.jit.script(model)),
    "inside a module": lambda model, x, _: nn.Sequential(torch.jit.script(model)),
}


@pytest.mark.parametrize("form", slow_except(FORMS, "loaded"))
def test_module_lowers_for_any_batch_size(form, tmp_path):
    model, x = Network().eval(), torch.randn(5, 1, 6, 6)
    script = FORMS[form](model, x[:3], tmp_path)
    compiled = torchlower.compile(script, x[:3], dynamic_shapes=({0: Dim.DYNAMIC},), engine=ENGINE)
    assert_matches(compiled(x), model(x))


class Halving(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.total = nn.Linear(3, 3), nn.Buffer(torch.zeros(3))

    def forward(self, x, limit: float = 1.0):
        if x.isnan().any():
            raise ValueError("not a number")
        passes = 0
        while x.abs().max() > limit:
            x, passes = x / 2, passes + 1
        x = self.layer(x) if x.sum() > 0 else -x
        self.total = self.total + x
        return {"x": self.total, "passes": passes}


def test_control_flow_on_data_and_state():
    model = Halving()
    script = torch.jit.script(copy.deepcopy(model))
    compiled = torchlower.compile(script, torch.zeros(3), engine=ENGINE)
    for x in (torch.tensor([9.0, 1, 2]), torch.tensor([-0.5, 0, 0]), torch.tensor([-3.0, 1, 1])):
        actual, expected = compiled(x), model(x)
        assert_matches(actual["x"], expected["x"])
        assert actual["passes"] == expected["passes"]
    assert_matches(script.total, model.total)
    with pytest.raises(torchlower.ArgumentError, match="raises an exception"):
        compiled(torch.full((3,), torch.nan))


def test_function_and_the_names_of_weights():
    @torch.jit.script
    def powers(x, count: int):
        found = [x]
        for _ in range(1, count):
            found.append(found[-1] * x)
        return torch.stack(found)

    x = torch.randn(3)
    assert_matches(torchlower.compile(powers, (x, 3), engine=ENGINE)(x, count=3), powers(x, 3))
    module = torchlower.lower(torch.jit.script(nn.Sequential(nn.Linear(3, 2))), x, weights="external")
    assert [slot.name for slot in module.signature.arguments] == ["0.weight", "0.bias", "input"]


def test_dtypes_and_powers_have_the_types_that_torchscript_gives_them():
    def program(x):
        is_long = x.dtype == torch.int64 and torch.result_type(x, 1.5) in [torch.float32]
        return x * 2 ** x.dim(), x + 1 if is_long else x - 1

    script, x = torch.jit.script(program), torch.arange(3)
    assert_matches(torchlower.compile(script, x, engine=ENGINE)(x), script(x))
