"""Compiles Linalg, TOSA or Torch-dialect text with IREE in this process, and runs it."""

import functools
import itertools
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import iree.runtime as hal
import numpy as np
import torch
from iree.compiler.api import Output, Session, Source

from torchlower.engines import Held, cache
from torchlower.engines.annotations import annotate_main
from torchlower.errors import ArgumentError, LoweringError
from torchlower.ir import DType, TensorType
from torchlower.tensors import to_array, to_tensor

_FLAGS = {
    "--iree-input-demote-f64-to-f32": "false",
    "--iree-opt-strip-assertions": "false",
    "--iree-vm-emit-polyglot-zip": "false",
}
# IREE mixes up the sizes and buffers that a structured loop carries. Our Linalg has blocks; these dialects cannot.
_STRUCTURED_DIALECTS = ("tosa.", "!torch.")
_STRUCTURED_FLAGS = {
    "--iree-preprocessing-pass-pipeline": "builtin.module(util.func(iree-top-level-scf-to-cfg))",
}
_HOST_FLAGS = {
    "--iree-hal-target-device": "local",
    "--iree-hal-local-target-device-backends": "llvm-cpu",
    "--iree-llvmcpu-target-cpu": "host",
    "--iree-llvmcpu-debug-symbols": "false",
}
_TARGET_FLAGS = {"--iree-hal-target-device", "--iree-hal-target-backends"}
_ELEMENT_TYPES = {
    DType.BOOL: "BOOL_8",
    DType.F8E4M3: "FLOAT_8_E4M3_FN",
    DType.F8E5M2: "FLOAT_8_E5M2",
    DType.BF16: "BFLOAT_16",
}
_ALIGNMENT = 64  # bytes; IREE reads host memory in place only at such addresses
_SMALL = 1 << 14  # bytes; a copy of less than this is cheaper than sharing
_DIAGNOSTIC_LENGTH = 1500  # characters; a diagnostic may print a whole weight
# IREE cannot pass a hoisted constant and a computed tensor to one argument of a block, and it gives some hoisted
# constants the wrong size.
_HOISTING_FAULT = re.compile("type mismatch for bb argument|of resource %__hoisted")
_FAILED_ASSERTION = re.compile(r"FAILED_PRECONDITION; (.*?)(?:; \n|; $|$)", re.DOTALL)


class Engine:
    """`device` is an IREE device URI. `flags` are those of `iree-compile`, and override ours of the same name."""

    targets = ("linalg-on-tensors", "tosa", "torch")
    static_only = False

    def __init__(self, flags: Sequence[str] = (), device: str = "local-task") -> None:
        flags = flags.split() if isinstance(flags, str) else list(flags)
        given = {flag.partition("=")[0] for flag in flags}
        driver = device.partition(":")[0]
        self._on_host = driver.startswith("local")
        defaults = {**_FLAGS, **(_HOST_FLAGS if self._on_host else {"--iree-hal-target-device": driver})}
        if given & _TARGET_FLAGS:
            given |= _TARGET_FLAGS
        self.flags = [f"{name}={value}" for name, value in defaults.items() if name not in given] + flags
        self._structured_flags = [f"{name}={value}" for name, value in _STRUCTURED_FLAGS.items() if name not in given]
        try:
            self._device = hal.get_device(device)
        except (ValueError, RuntimeError) as error:
            raise LoweringError(f"IREE cannot open the device {device!r}: {error}", "engine") from error

    def load(
        self,
        text: str,
        entry: str,
        arguments: Sequence[TensorType],
        results: Sequence[TensorType],
        weights: Sequence[np.ndarray] = (),
        held: Held | None = None,
    ) -> "Executable":
        updates = held.updates if held and self._on_host else {}
        storage = {len(weights) + at: f"iree.abi.output = {result} : index" for at, result in updates.items()}
        module = self._compile(annotate_main(text, storage))
        function = module.lookup_function(entry)
        if function is None:
            raise LoweringError(f"the module has no public function '{entry}'", "engine")
        try:
            context = hal.VmContext(_instance(), [hal.create_hal_module(_instance(), self._device), module])
        except (ValueError, RuntimeError, IndexError) as error:
            raise LoweringError(f"IREE cannot load the module: {error}", "engine") from error
        # IREE may write over an argument that a program only updates a copy of. Our Linalg gives it no occasion to.
        memory = _Memory(self._device, self._on_host, lends=not _is_structured(text))
        return Executable(memory, context, function, results, weights, updates)

    def _compile(self, text: str) -> Any:
        flags = [*self._structured_flags, *self.flags] if _is_structured(text) else self.flags

        def build() -> Any:
            try:
                code = _compile(text, flags)
            except LoweringError as error:
                if not _HOISTING_FAULT.search(str(error)):
                    raise
                code = _compile(text, [*flags, "--iree-opt-const-expr-hoisting=false"])
            return _restore(code), lambda: code

        if any("dump" in flag or "print" in flag for flag in flags):
            return build()[0]
        return cache.cached([cache.versions("iree-base-compiler", "iree-base-runtime"), *flags, text], build, _restore)


def _is_structured(text: str) -> bool:
    return any(prefix in text for prefix in _STRUCTURED_DIALECTS)


@functools.cache
def _instance() -> Any:
    return hal.VmInstance()


def _restore(code: bytes) -> Any:
    return hal.VmModule.copy_buffer(_instance(), code)


def _compile(text: str, flags: Sequence[str]) -> bytes:
    diagnostics: list[str] = []

    def record(diagnostic: Any) -> bool:
        if diagnostic.severity.name == "ERROR":
            diagnostics.append(f"{diagnostic.message[:_DIAGNOSTIC_LENGTH]} at {diagnostic.location}")
        return True

    with Session() as session:
        try:
            session.set_flags(*flags)
        except ValueError as error:
            raise LoweringError(f"IREE refuses its flags: {error}", "engine") from error
        with session.context.attach_diagnostic_handler(record), session.invocation() as invocation:
            if not (invocation.parse_source(Source.wrap_buffer(session, text.encode())) and invocation.execute()):
                raise LoweringError("IREE cannot compile the module:\n" + "\n".join(diagnostics[:3]), "engine")
            output = Output.open_membuffer()
            invocation.output_vm_bytecode(output)
    return bytes(output.map_memory())


@functools.cache
def _element_type(dtype: DType) -> Any:
    kind = "COMPLEX" if dtype.is_complex else "FLOAT" if dtype.is_float else "INT"
    return getattr(hal.HalElementType, _ELEMENT_TYPES.get(dtype) or f"{kind}_{dtype.bits}")


class _Memory:
    """Moves arrays to and from one device, in place where the device is the host."""

    def __init__(self, device: Any, on_host: bool, lends: bool) -> None:
        self._lends = lends and on_host
        self._device, self._allocator, self._on_host = device, device.allocator, on_host
        self._kind = int(hal.MemoryType.DEVICE_LOCAL) | (int(hal.MemoryType.HOST_VISIBLE) if on_host else 0)
        self._usage = int(hal.BufferUsage.DEFAULT) | (int(hal.BufferUsage.MAPPING) if on_host else 0)

    def upload(self, array: np.ndarray, *, borrow: bool) -> Any:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if borrow and self._lends and data.size >= _SMALL and data.ctypes.data % _ALIGNMENT == 0:
            buffer = self._allocator.import_host_allocation(data, self._kind, self._usage)
        else:
            buffer = self._allocator.allocate_buffer_copy(self._kind, self._usage, self._device, data)
        return hal.HalBufferView(buffer, array.shape, _element_type(DType.of(array)))

    def _bytes(self, view: Any) -> np.ndarray:
        size = view.byte_length
        if size == 0:
            return np.empty(0, np.uint8)
        if self._on_host:
            return view.map().asarray([size], np.dtype(np.uint8))
        flat = hal.HalBufferView(view.get_buffer(), [size], hal.HalElementType.UINT_8)
        return hal.DeviceArray(self._device, flat).to_host()

    def download(self, view: Any, dtype: DType) -> np.ndarray:
        return self._bytes(view).view(dtype.numpy).reshape(view.shape)

    def mapped(self, views: Sequence[Any]) -> Iterator[np.ndarray]:
        """The host memory of those views that a large result could lie in."""
        return (self._bytes(view) for view in views if self._on_host and view.byte_length >= _SMALL)

    def is_mutable(self, view: Any) -> bool:
        """False of a module's constant."""
        return not int(view.get_buffer().allowed_usage()) & int(hal.BufferUsage.SHARING_IMMUTABLE)


class Executable:
    def __init__(
        self,
        memory: _Memory,
        context: Any,
        function: Any,
        results: Sequence[TensorType],
        weights: Sequence[np.ndarray],
        updates: Mapping[int, int],
    ) -> None:
        self._overwritten = {result: argument for argument, result in updates.items()}
        self._memory, self._context, self._function = memory, context, function
        self._result_types = [result.dtype for result in results]
        self._weights = [memory.upload(weight, borrow=False) for weight in weights]
        self._lock = threading.Lock()  # a context runs one call at a time

    def __call__(self, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        views = [self._memory.upload(to_array(argument), borrow=True) for argument in arguments]
        inputs, outputs = hal.VmVariantList(len(self._weights) + len(views)), hal.VmVariantList(len(self._result_types))
        for view in (*self._weights, *views):
            inputs.push_ref(view.ref)
        try:
            with self._lock:
                self._context.invoke(self._function, inputs, outputs)
        except (RuntimeError, ValueError) as error:
            if failed := _FAILED_ASSERTION.search(str(error)):
                raise ArgumentError(failed[1]) from None
            raise
        results: list[np.ndarray] = []
        in_place = {}
        for position, dtype in enumerate(self._result_types):
            view = outputs.get_as_object(position, hal.HalBufferView)
            array = self._memory.download(view, dtype)
            at = self._overwritten.get(position)
            if at is not None and array.ctypes.data == arguments[at].data_ptr():
                in_place[position] = arguments[at]
                results.append(array)
                continue
            others = itertools.chain(results, self._memory.mapped([*self._weights, *views]))
            is_private = array.nbytes >= _SMALL and self._memory.is_mutable(view)
            results.append(
                array if is_private and not any(np.may_share_memory(array, x) for x in others) else array.copy()
            )
        return [in_place[at] if at in in_place else to_tensor(array) for at, array in enumerate(results)]
