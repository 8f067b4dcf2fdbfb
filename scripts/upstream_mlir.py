"""The engine "upstream": MLIR's own bufferization, loops, LLVM and execution engine, from torch-mlir's wheel.

It shares no passes with IREE's compiler, so it shows whether Linalg text suits a back end built from stock ones.
"""

import ctypes

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import torch  # noqa: F401  (it registers the pass that copies memory)
from torch_mlir.execution_engine import ExecutionEngine
from torch_mlir.passmanager import PassManager

from torchlower import LoweringError, extend

# With analysis and without `allow-return-allocs-from-loops`, which is the strictest that the pass can be.
BUFFERIZE = "one-shot-bufferize{bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map}"
# torch-mlir's reference back end starts so, which undoes some ways of writing into a loop's own tensors.
FUSE = "func.func(linalg-generalize-named-ops,linalg-fuse-elementwise-ops)"
_TO_LLVM = (
    "buffer-deallocation-pipeline",
    "convert-bufferization-to-memref",
    "func.func(refback-munge-memref-copy)",  # the wheel lacks the run-time library that copies strided memory
    "func.func(convert-linalg-to-loops,lower-affine,llvm-request-c-wrappers)",
    "generate-runtime-verification",  # so an access out of bounds ends the process
    "func.func(arith-expand{include-bf16 include-f8e8m0 include-f4e2m1})",
    "convert-math-to-llvm{approximate-log1p=false}",
    "convert-math-to-libm",
    "expand-strided-metadata",
    "lower-affine",
    "convert-scf-to-cf",
    "convert-to-llvm",
    "reconcile-unrealized-casts",
)
_DECOMPOSE_SOFTMAX = """
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %found = transform.structured.match ops{["linalg.softmax"]} in %root : (!transform.any_op) -> !transform.any_op
    %parts = transform.structured.decompose_interface %found : (!transform.any_op) -> !transform.any_op
    transform.yield
  }
}
"""
_free = ctypes.CDLL(None).free


class Upstream(extend.Engine):
    """`passes` take the text to buffers. A failed assertion ends the process."""

    name = "upstream"
    targets = ("linalg-on-tensors",)
    dynamic_shapes = True

    def __init__(self, passes=(FUSE, BUFFERIZE)):
        self._passes = ",".join([*passes, *_TO_LLVM])

    def load(self, code):
        engine = self._compile(code.text)

        def run(*arrays):
            copies = [np.array(array, order="C") for array in arrays]  # a bufferized function may write its arguments
            returned = np.zeros(sum(3 + 2 * result.rank for result in code.results), np.int64)
            descriptors = [returned] * bool(code.results) + list(map(_descriptor, copies))
            engine.invoke(code.entry, *(ctypes.pointer(ctypes.c_void_p(each.ctypes.data)) for each in descriptors))
            words = iter(returned.tolist())
            taken = [_taken(words, result) for result in code.results]
            for allocated in {allocated for _, allocated in taken}:  # a result may be given twice
                _free(ctypes.c_void_p(allocated))
            return [array for array, _ in taken]

        return run

    def _compile(self, text):
        with ir.Context() as context:
            context.enable_multithreading(False)
            try:
                module = ir.Module.parse(text)
                if "linalg.softmax" in text:
                    _decompose_softmax(module)
                PassManager.parse(f"builtin.module({self._passes})").run(module.operation)
                return ExecutionEngine(module, opt_level=0)
            except (ir.MLIRError, RuntimeError) as error:
                raise LoweringError(f"upstream MLIR cannot compile the module: {str(error)[:1500]}", "engine") from None


def _decompose_softmax(module):
    from torch_mlir._mlir_libs._mlirTransformInterpreter import apply_named_sequence

    script = ir.Module.parse(_DECOMPOSE_SOFTMAX)
    apply_named_sequence(module.operation, script.body.operations[0].operation, script.operation)


def _descriptor(array):
    strides = [int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim)]
    return np.array([array.ctypes.data, array.ctypes.data, 0, *array.shape, *strides], np.int64)


def _taken(words, result):
    """A copy of the array that the next words describe, and the address of its memory."""
    allocated, aligned, _ = next(words), next(words), next(words)
    shape = [next(words) for _ in range(2 * result.rank)][: result.rank]
    array = np.empty(shape, result.dtype.numpy)
    ctypes.memmove(array.ctypes.data, aligned, array.nbytes)
    return array, allocated
