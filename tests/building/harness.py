import importlib.util
import subprocess

import torch

ANY_ROWS = ({0: torch.export.Dim("rows", max=1000)},)


def perceptron(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.GELU(), torch.nn.Linear(512, 40)).eval()


def package(folder):
    """The folder's own Python."""
    (weights,) = folder.glob("*.weights")
    spec = importlib.util.spec_from_file_location(weights.stem, weights.with_suffix(".py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
