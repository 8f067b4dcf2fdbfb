"""External data, and files that are damaged or hold what is not supported."""

import onnx
import pytest
import torch

import torchlower
from tests.frontends.onnx.models import classifier, expected, model
from tests.helpers import assert_matches
from torchlower.frontends.onnx.model import read

X = torch.randn(2, 3, 6, 6)


@pytest.fixture
def saved(tmp_path):
    proto, path = classifier(), tmp_path / "model" / "net.onnx"
    truth = expected(proto, X)
    path.parent.mkdir()
    onnx.save(proto, path, save_as_external_data=True, location="net.data", size_threshold=0)
    return path, truth


def test_external_data_is_mapped(saved):
    path, truth = saved
    assert_matches(torchlower.compile(path)(X), truth)
    loaded = read(path)
    weight = loaded.tensor(loaded.proto.graph.initializer[0])
    assert not weight.untyped_storage().resizable()
    assert str(path.with_suffix(".data")) in open("/proc/self/maps").read()  # noqa: SIM115


@pytest.mark.parametrize("location", ["../outside.data", "{folder}/outside.data", "link.data"])
def test_a_path_that_leaves_the_folder_is_refused(saved, tmp_path, location):
    path, _ = saved
    path.with_suffix(".data").rename(tmp_path / "outside.data")
    path.with_name("link.data").symlink_to(tmp_path / "outside.data")
    proto = onnx.load(path, load_external_data=False)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = location.format(folder=tmp_path)
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(torchlower.LoweringError, match="leaves the model's folder"):
        torchlower.compile(path)


@pytest.mark.parametrize(
    "suffix, damage, message",
    [
        (".data", lambda data: data[:-4], "truncated"),
        (".onnx", lambda data: data[:-9], "damaged"),
        (".onnx", lambda _: b"", "damaged"),
        (".onnx", lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
    ],
)
def test_damage_is_named(saved, suffix, damage, message):
    file = saved[0].with_suffix(suffix)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(torchlower.LoweringError, match=message):
        torchlower.lower(saved[0])


def test_one_error_names_every_node_at_fault():
    proto = model(
        """net (float[2, 3] x) => (float[2, 3] c, float[2, 3] d) {
            [first] a = com.microsoft.Unheard(x)
            b = Relu(a)
            [second] c = Mystery(b)
            [third] d = MatMul(x, x)
        }"""
    )
    with pytest.raises(torchlower.LoweringError) as raised:
        torchlower.compile(proto)
    assert [problem.location.module_path for problem in raised.value.problems] == [
        f"node '{name}'" for name in ("first", "second", "third")
    ]
