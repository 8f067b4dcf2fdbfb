import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import torchlower
from examples.from_c.model import classifier
from tests.building.harness import ANY_ROWS, output_of, package, perceptron

EXAMPLE = Path(__file__).parents[2] / "examples/from_c"
SANITIZED = ["cc", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
HOSTILE = '*/ #error "\\\n??/ %s%n é \0'
ROWS = torch.tensor([[1.0, 2, 3, 4], [0, 0, 0, 0], [-1, 5, 2, -3]])


def assert_prints_eagers_result(printed):
    assert "main takes f32[batch, 4] and gives f32[batch, 3]" in printed
    np.testing.assert_allclose(np.loadtxt(printed.splitlines()[-3:]), classifier()[0](ROWS).detach(), atol=2e-6)


def test_the_example_runs_by_its_own_lines_and_under_the_sanitizer(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    lines = re.findall(r"^ \* +\$ (.*)", (EXAMPLE / "main.c").read_text(), re.MULTILINE)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert_prints_eagers_result(output_of("sh", "-ec", "\n".join(lines), cwd=tmp_path, env=environment))
    sanitized = lines[1].replace("cc", " ".join(SANITIZED + STRICT), 1)
    assert_prints_eagers_result(output_of("sh", "-ec", f"{sanitized}\n{lines[2]}", cwd=tmp_path))
    needed = re.findall(r"NEEDED.*\[(.*)\]", output_of("readelf", "-d", tmp_path / "net/libnet.so"))
    assert set(needed) <= {"libc.so.6", "libm.so.6", "libpthread.so.0"}


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.ones(5))

    def forward(self, named):
        self.counts.index_add_(0, named[HOSTILE], torch.ones_like(named[HOSTILE], dtype=torch.float32))
        return (self.counts > 1).nonzero(), self.counts.sum()


def test_two_models_in_one_program_and_every_error(net, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", " ".join(SANITIZED))  # so the runtime's own accesses are watched too
    shapes = ({HOSTILE: {0: torch.export.Dim("n")}},)
    functions = {'*/ "count" ??/': Counter()}
    folder = torchlower.build(
        functions, ({HOSTILE: torch.tensor([1, 2])},), tmp_path / "counter", dynamic_shapes=shapes
    )
    includes, objects = [f"-I{net}", f"-I{folder}"], [net / "net.o", folder / "counter.o"]
    source = Path(__file__).with_name("two_models.c")
    output_of(*SANITIZED, *STRICT, *includes, source, *objects, "-lm", "-pthread", "-o", tmp_path / "main")
    assert output_of(tmp_path / "main", net / "net.weights", folder / "counter.weights") == "done\n"


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


def example_for(cpu, compiler, folder):
    model, examples = classifier()
    torchlower.build(model, examples, folder / "net", dynamic_shapes=({0: torch.export.Dim("batch")},), cpu=cpu)
    output_of(compiler, "-static", EXAMPLE / "main.c", "-Inet", "net/net.o", "-lm", "-o", "main", cwd=folder)


def assert_lacks(instructions, emulator, cpu, folder):
    done = subprocess.run([emulator, "-cpu", cpu, "./main"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1 and f"this processor lacks {instructions}" in done.stderr


@needs("qemu-x86_64-static")
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs a compiler for x86")
def test_an_older_processor_is_told_what_it_lacks(tmp_path):
    example_for("x86-64-v3", "cc", tmp_path)
    assert_prints_eagers_result(output_of("qemu-x86_64-static", "-cpu", "Haswell", "./main", cwd=tmp_path))
    assert_lacks("avx, avx2, bmi", "qemu-x86_64-static", "Nehalem", tmp_path)
    example_for("x86-64-v4", "cc", tmp_path)
    assert_lacks("avx512bw, avx512dq", "qemu-x86_64-static", "Haswell", tmp_path)


@needs("aarch64-linux-gnu-gcc", "qemu-aarch64-static")
def test_a_cross_build_for_arm(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "aarch64-linux-gnu-gcc")
    example_for("aarch64", "aarch64-linux-gnu-gcc", tmp_path)
    assert_prints_eagers_result(output_of("qemu-aarch64-static", "-cpu", "cortex-a53", "./main", cwd=tmp_path))
    output_of("aarch64-linux-gnu-gcc", EXAMPLE / "main.c", "-Inet", "-Lnet", "-lnet", "-o", "linked", cwd=tmp_path)
    emulated = "qemu-aarch64-static", "-L", "/usr/aarch64-linux-gnu", "-E", "LD_LIBRARY_PATH=net", "./linked"
    assert_prints_eagers_result(output_of(*emulated, cwd=tmp_path))
    if os.uname().machine != "aarch64":
        with pytest.raises(ValueError, match="built for the cpu aarch64, but this processor is"):
            package(tmp_path / "net").load()
    example_for("armv8.4-a", "aarch64-linux-gnu-gcc", tmp_path)
    assert_lacks("dotprod", "qemu-aarch64-static", "cortex-a53", tmp_path)


@pytest.mark.slow
@needs("c++")
def test_the_header_is_cpp_too(tmp_path):
    folder = torchlower.build(perceptron(), torch.randn(3, 64), tmp_path / "net", dynamic_shapes=ANY_ROWS)
    (tmp_path / "main.cpp").write_text('#include "net.h"\nint main() { return net_function_count() != 1; }')
    output_of("c++", "-Wall", "-Werror", "main.cpp", f"-I{folder}", "net/net.o", "-o", "main", cwd=tmp_path)
    assert output_of(tmp_path / "main") == ""


@pytest.mark.slow
def test_minilm_in_an_environment_without_pytorch(tmp_path):
    from examples.minilm import build

    build.build(tmp_path / "minilm")
    output_of(sys.executable, "-m", "venv", tmp_path / "small")
    output_of(tmp_path / "small/bin/pip", "install", "numpy", "tokenizers<1")
    sentences = ["A dog barks.", "A puppy yaps at the postman.", "Rates rose."]
    command = tmp_path / "small/bin/python", Path(build.__file__).with_name("embed.py"), *sentences
    printed = output_of(*command, env={"PYTHONPATH": str(tmp_path / "minilm")})
    texts = build.AutoTokenizer.from_pretrained(build.NAME)(sentences, padding=True, return_tensors="pt")
    vectors = build.Embedder()(texts["input_ids"], texts["attention_mask"]).detach()
    np.testing.assert_allclose(np.loadtxt(printed.splitlines(), usecols=0), vectors @ vectors[0], atol=2e-5)
