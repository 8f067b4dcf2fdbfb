"""Programs that can tell where a tensor's elements lie in memory."""

import pytest
import torch
from torch.export import Dim

import torchlower
from tests.helpers import assert_matches


@pytest.mark.parametrize("size, step", [(2, 4), (3, 3), (2, 7)])
def test_write_through_windows_leaves_the_rest(size, step):
    def program(x):
        y = x + 1
        y.t()[1:].unfold(1, size, step).neg_()
        x.unfold(0, size, step)[0] = 0
        x.unfold(0, 1, 3).mul_(3)
        return y

    compiled = torch.compile(program, backend="torchlower", options={"engine": "interpreter"})
    for run in (compiled, torchlower.compile(program, torch.zeros(8, 3), engine="interpreter")):
        ours = torch.randn(8, 3)
        theirs = ours.clone()
        assert_matches((run(ours), ours), (program(theirs), theirs))


def test_input_whose_strides_are_seen_must_keep_them(tmp_path):
    def program(x, y):
        return (x * 2).as_strided((2, 2), (1, 2)) + y[:2, :2]

    x, transposed = torch.randn(5, 3), torch.randn(3, 5).t()
    shapes = ({0: Dim.DYNAMIC}, None)
    torchlower.lower(program, (x[:4], x), dynamic_shapes=shapes).save(tmp_path / "strided.mlir")
    compiled = torchlower.load(tmp_path / "strided.mlir").compile()
    assert_matches(compiled(x, transposed), program(x, transposed))
    with pytest.raises(torchlower.ArgumentError, match=r"argument 'x' with as_strided.*\[3, 1\].*\[1, 5\]"):
        compiled(transposed, x)
    compiled = torchlower.compile(program, (transposed, x), engine="interpreter")
    assert_matches(compiled(transposed, x), program(transposed, x))


def test_input_whose_offset_is_seen_must_keep_it():
    x = torch.arange(6.0)
    compiled = torchlower.compile(lambda x: x.as_strided((2,), (1,), 2), x[:5], engine="interpreter")
    assert compiled(x[:5]).tolist() == [2, 3]
    with pytest.raises(torchlower.ArgumentError, match="as_strided"):
        compiled(x[1:])
