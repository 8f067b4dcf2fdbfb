"""Runs the node tests that ship in the `onnx` package, and prints how many pass.

python -m scripts.onnx_coverage native xla iree torch-mlir
"""

import collections
import multiprocessing
import os
import re
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

import torchlower
from torchlower.errors import LoweringError
from torchlower.frontends.onnx.element_types import from_array
from torchlower.tensors import to_array

DATA = Path(onnx.__file__).parent / "backend/test/data"
RELATIVE, ABSOLUTE = 1e-3, 1e-7  # ONNX's own
_RANDOM = re.compile(r"test_(bernoulli|training_dropout(?!_zero_ratio))")
_READERS = {
    "tensor_type": (TensorProto, numpy_helper.to_array),
    "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
    "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
}


@dataclass(frozen=True)
class Case:
    folder: Path

    @property
    def name(self):
        return self.folder.name

    @property
    def model(self):
        return onnx.load(self.folder / "model.onnx")

    def data(self, side):
        """The inputs or the outputs. Old models list their weights after their inputs."""
        found = []
        for position, value in enumerate(getattr(self.model.graph, side)):
            kind, convert = _READERS[value.type.WhichOneof("value")]
            if (file := self.folder / f"test_data_set_0/{side}_{position}.pb").exists():
                found.append(convert(kind.FromString(file.read_bytes())))
        return found

    def expected(self):
        """The stored results, but for a few that are wrong, which are worked out here."""
        if self.name.startswith("test_dft_inverse"):  # they hold the rounding of f32, above ONNX's own tolerance
            y = np.fft.ifft(self.data("input")[0].astype(np.float64) @ [1, 1j], axis=1)
            return [np.stack([y.real, y.imag], -1).astype(np.float32)]
        if re.match(r"test_qlinearmatmul_.D_int8", self.name):  # they wrap, where the specification saturates
            a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = (x.astype(np.float64) for x in self.data("input"))
            y = ((a - a_zero) * a_scale) @ ((b - b_zero) * b_scale)
            return [(np.rint(y / scale) + zero).clip(-128, 127).astype(np.int8)]
        return self.data("output")

    def is_counted(self):
        """Whether it takes and gives only numeric tensors, and its results are not random."""
        graph = self.model.graph
        types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
        return types.isdisjoint({TensorProto.UNDEFINED, TensorProto.STRING}) and not _RANDOM.match(self.name)


def cases(group="node"):
    return [Case(folder) for folder in sorted((DATA / group).iterdir())]


def assert_agrees(actual, expected):
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_agrees(*pair)
    elif expected is None:
        assert actual is None
    else:
        actual, expected = to_array(actual) if hasattr(actual, "detach") else actual, to_array(from_array(expected))
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), f"{actual.dtype}{actual.shape}"
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected)
        else:
            relative = 2**-6 if expected.dtype.name == "bfloat16" else RELATIVE
            np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), relative, ABSOLUTE)


def run_on(engine, case):
    results = torchlower.compile(case.model, engine=engine)(*case.data("input"))
    return results if isinstance(results, tuple) else (results,)


def run_through_torch_mlir(case):
    """Its importer and its pipelines to Linalg. IREE then runs that, as it does ours."""
    import iree.compiler
    import iree.runtime
    from torch_mlir import ir
    from torch_mlir.dialects import torch as torch_dialect
    from torch_mlir.extras import onnx_importer
    from torch_mlir.passmanager import PassManager

    context = ir.Context()
    torch_dialect.register_dialect(context)
    info = onnx_importer.ModelInfo(onnx.shape_inference.infer_shapes(case.model, data_prop=True))
    module = info.create_module(context=context).operation
    onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
    passes = "torch-onnx-to-torch-backend-pipeline,torch-backend-to-linalg-on-tensors-backend-pipeline"
    PassManager.parse(f"builtin.module({passes})", context).run(module)
    flags = ["--iree-llvmcpu-target-cpu=host", "--iree-input-demote-f64-to-f32=false"]
    binary = iree.compiler.compile_str(str(module), target_backends=["llvm-cpu"], extra_args=flags)
    loaded = iree.runtime.load_vm_flatbuffer(binary, driver="local-sync")
    inputs = [x.view(f"i{x.itemsize}") if x.dtype.kind == "u" else x for x in case.data("input")]
    results = loaded[case.model.graph.name](*inputs)
    results = [np.array(x.to_host()) for x in (results if isinstance(results, tuple) else [results])]
    pairs = zip(results, case.data("output"), strict=True)  # Linalg's integers have no sign
    return [x.view(like.dtype) if like.dtype.kind in "ub" and x.itemsize == like.itemsize else x for x, like in pairs]


def judge(runner, case):
    """The outcome, and what went wrong."""
    warnings.simplefilter("ignore")
    try:
        results = run_through_torch_mlir(case) if runner == "torch-mlir" else run_on(runner, case)
    except Exception as error:
        return "refused" if runner == "torch-mlir" or isinstance(error, LoweringError) else "crashed", str(error)
    try:
        assert_agrees(results, case.expected())
    except AssertionError as error:
        return "wrong", str(error)
    return "passed", ""


def outcomes(runner, chosen):
    """In a process of its own, which a compiler may take down with it."""
    pool = None
    for case in chosen:
        pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            yield case, *pool.submit(judge, runner, case).result()
        except BrokenProcessPool:
            pool = None
            yield case, "crashed", "the process died"


@click.command()
@click.argument("runners", nargs=-1, required=True)
@click.option("-k", "--match", default="", help="Only the tests whose names hold this regular expression.")
@click.option("--every", default=1, help="Only every Nth test.")
def main(runners, match, every):
    """RUNNERS are engines, or torch-mlir."""
    os.environ["TORCHLOWER_REPORTS"] = "0"
    chosen = [case for case in cases() if re.search(match, case.name) and case.is_counted()][::every]
    for runner in runners:
        counts = collections.Counter()
        for case, outcome, reason in outcomes(runner, chosen):
            counts[outcome] += 1
            if outcome != "passed":
                print(f"{case.name}: {outcome}: {' '.join(reason.split())[:300]}", file=sys.stderr, flush=True)
        others = " | ".join(str(counts[outcome]) for outcome in ("refused", "crashed", "wrong"))
        print(f"| {runner} | {counts['passed']} of {len(chosen)} ({counts['passed'] / len(chosen):.1%}) | {others} |")


if __name__ == "__main__":
    main()
