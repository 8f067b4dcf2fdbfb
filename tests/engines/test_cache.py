import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torchlower
from tests.helpers import assert_matches
from torchlower.engines import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHLOWER_CACHE_DIR", str(tmp_path / "the cache é"))
    monkeypatch.delenv("TORCHLOWER_CACHE_BYTES")
    return tmp_path / "the cache é"


@pytest.fixture
def writes(monkeypatch):
    paths, write = [], cache._write
    monkeypatch.setattr(cache, "_write", lambda path, *rest: (paths.append(path), write(path, *rest)))
    return paths


def fetch(key, payload):
    return cache.cached([key], lambda: (("built", payload), lambda: payload), lambda data: ("restored", data))


@pytest.mark.parametrize("engine", ["xla", "iree"])
def test_a_program_is_compiled_once_and_never_runs_with_stale_weights(folder, writes, engine):
    model, x = torch.nn.Linear(16, 8), torch.randn(3, 16)

    def compilations():
        assert_matches(torchlower.compile(model, x, engine=engine)(x), model(x))
        return len(writes)

    assert (compilations(), compilations()) == (1, 1)
    model.weight.data.mul_(2)  # an argument of the compiled code
    assert compilations() == 1
    model.bias.data.add_(1)  # small enough to be a constant in it
    assert compilations() == 2


def test_options_versions_and_the_processor_are_in_the_key(folder, writes, monkeypatch):
    def compile(**options):
        torchlower.compile(torch.sin, torch.ones(3), engine_options={"options": options})

    compile()
    compile(xla_cpu_enable_fast_min_max=True)
    monkeypatch.setattr(cache, "versions", lambda *_: "later")
    compile()
    monkeypatch.setattr(cache, "_processor", lambda: "another")
    compile()
    assert len(set(writes)) == 4


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-3], lambda data: b"", lambda data: data[:40] + b"?" + data[41:]]
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    fetch("a", b"x" * 50)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [fetch("a", b"x" * 50)[0] for _ in range(2)] == ["built", "restored"]


def test_an_entry_under_anothers_name_is_rebuilt(folder, writes):
    fetch("a", b"a"), fetch("b", b"b")
    writes[0].replace(writes[1])
    assert fetch("b", b"b") == ("built", b"b")


def test_the_entries_used_longest_ago_go_first_and_other_files_stay(folder, writes, monkeypatch):
    monkeypatch.setenv("TORCHLOWER_CACHE_BYTES", "300")
    fetch("a", b"a" * 100), fetch("b", b"b" * 100)
    (folder / "notes.txt").write_text("mine" * 100)
    for age, path in enumerate(writes):
        os.utime(path, (age, age))
    fetch("a", b""), fetch("c", b"c" * 100), fetch("huge", b"h" * 400)
    assert set(folder.iterdir()) == {writes[0], writes[2], folder / "notes.txt"}


def test_it_is_private_and_a_folder_that_others_can_write_is_not_used(folder):
    fetch("a", b"a")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]
    folder.chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        assert fetch("a", b"a")[0] == "built"


def test_a_folder_that_cannot_be_made_costs_only_a_warning(folder):
    folder.write_text("a file")
    with pytest.warns(UserWarning, match="cannot be made"):
        assert fetch("a", b"a") == ("built", b"a")


def test_concurrent_writers_never_give_a_reader_half_an_entry(folder, monkeypatch):
    monkeypatch.setenv("TORCHLOWER_CACHE_BYTES", str(3 << 16))
    payloads = [bytes([n % 5]) * (1 << 16) for n in range(300)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda payload: fetch(str(payload[0]), payload)[1], payloads)) == payloads
    assert len(list(folder.iterdir())) <= 2
