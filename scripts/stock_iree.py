"""The engine "stock-iree": the `iree-compile` command, with the flags that docs/linalg.md gives and no others."""

import subprocess

from iree.compiler.tools.binaries import find_tool

from torchlower import LoweringError, extend
from torchlower.engines.iree.runtime import Runtime

FLAGS = (
    "--iree-hal-target-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-input-demote-f64-to-f32=false",
    "--iree-opt-strip-assertions=false",
)


def iree_compile(text):
    done = subprocess.run([find_tool("iree-compile"), "-", *FLAGS], input=text.encode(), capture_output=True)
    if done.returncode:
        raise LoweringError(f"iree-compile ended with {done.returncode}: {done.stderr.decode()[:1500]}", "engine")
    return done.stdout


class StockIree(extend.Engine):
    name = "stock-iree"
    targets = ("linalg-on-tensors",)
    dynamic_shapes = True
    raises_assertions = True
    named_parameters = True

    def executable(self, code):
        return Runtime("local-task").load(iree_compile(code.text), code)
