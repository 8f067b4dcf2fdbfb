import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
USE_OUTSIDE = """
import sys, torch
compiled = torch.compile(torch.nn.ReLU(), backend="torchlower")
import torchlower, torchlower.fx
assert not {"jax", "jaxlib", "iree", "torch_mlir"} & set(sys.modules), "importing loaded an engine"
assert compiled(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]
assert "torch.aten.relu" in str(torchlower.fx.export_and_import(torch.nn.ReLU(), torch.ones(1)))
print(torchlower.__file__)
"""


@pytest.mark.slow
def test_a_wheel_works_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", source], check=True, capture_output=True)
    (wheel,) = (source / "dist").glob("*.whl")
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel], check=True)
    environment = {**os.environ, "PYTHONPATH": str(site)}
    run = subprocess.run(
        [sys.executable, "-c", USE_OUTSIDE], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert run.stdout.startswith(str(site)), run.stderr
