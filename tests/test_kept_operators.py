"""What a back end sees of an operator in `keep`."""

import re

import pytest
import torch
from torch.nn import functional

import torchlower
from tests.helpers import assert_matches
from torchlower.targets.attributes import read_attribute


def attributes_of(module):
    found = re.findall(r"(?:composite_attributes|torchlower\.attributes) = (.*)", str(module))
    return [read_attribute(text) for text in found]


@pytest.mark.parametrize("target", ["stablehlo", "linalg"])
def test_absent_operands_can_be_told_apart(target):
    def program(x, w, index):
        norms = [functional.layer_norm(x, [4], *pair) for pair in ((w, None), (None, w), (w, w))]
        return *norms, x[:, index]

    args = torch.randn(3, 4), torch.randn(4), torch.tensor([2, 0])
    module = torchlower.lower(program, args, target=target, keep=["aten.layer_norm", "aten.index"])
    assert [(each.get("operand_names"), each.get("absent_operands")) for each in attributes_of(module)] == [
        (["input", "weight"], ["bias"]),
        (["input", "bias"], ["weight"]),
        (None, None),
        (["self", "indices[1]"], ["indices[0]"]),
    ]
    assert_matches(module.compile()(*args), program(*args))


def select_and_mix(x, w):
    rows = functional.linear(x[(x[:, 0] > 0).nonzero()[:, 0]], w)
    return rows.softmax(0), rows.softmax(1), x.sign().nonzero().shape[0] * w


@pytest.mark.parametrize("target", ["stablehlo", "linalg"])
def test_keep_holds_beside_sizes_that_depend_on_data(target):
    x, w = torch.randn(6, 4), torch.randn(3, 4)
    module = torchlower.lower(
        select_and_mix, (x, w), target=target, keep=["aten.linear", "aten.softmax", "aten.nonzero"]
    )
    for name, count in (("linear", 1), ("softmax", 2), ("nonzero", 2)):
        assert len(re.findall(rf"func.func private @aten.{name}", str(module))) == count
    compiled = module.compile()
    for given in (x, x.abs(), -x.relu()):
        assert_matches(compiled(given, w), select_and_mix(given, w))


def test_padded_operands_come_with_their_real_sizes_only_where_those_matter():
    module = torchlower.lower(
        select_and_mix, (torch.randn(6, 4), torch.randn(3, 4)), keep=["aten.softmax", "aten.nonzero"]
    )
    found, across, along, _ = attributes_of(module)
    (count,) = found["size_results"]
    assert found["result_shapes"] == [[count, 1]]
    assert (across["size_operands"], across["operand_shapes"]) == ([count], [[count, 3]])
    assert along == {"dim": 1}
