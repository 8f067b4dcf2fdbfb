"""Compiles StableHLO text with XLA, and runs it on PyTorch's own memory."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.extend import backend as jax_backend
from jax.extend import mlir as jax_mlir
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context, module_to_bytecode
from jaxlib import _jax

from torchlower.errors import ArgumentError, LoweringError
from torchlower.ir import TensorType
from torchlower.tensors import to_tensor

_OPTIONS = {"xla_allow_excess_precision": False}  # or a round trip through bf16 would be dropped
_ALIGNMENT = 64  # bytes; XLA reads host memory in place only at such addresses
_DLPACK_CPU = 1


class Engine:
    """`options` are XLA's compiler options by name, and override those that tuning chose."""

    targets = ("stablehlo",)
    static_only = True

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self.options = dict(options or {})
        self._backend = jax_backend.get_backend("cpu")
        self._device = self._backend.local_devices()[0]
        self._resident: dict[int, tuple[np.ndarray, Any]] = {}  # executables for different sizes share the weights

    def load(
        self,
        text: str,
        entry: str,
        arguments: Sequence[TensorType],
        results: Sequence[TensorType],
        weights: Sequence[np.ndarray] = (),
    ) -> "Executable":
        shapes = [*(weight.shape for weight in weights), *(argument.shape for argument in arguments)]
        ready = entry == "main" and "?x" not in text and "@shape_assertion" not in text
        options = jax_backend.get_compile_options(1, 1, env_options_overrides={**_OPTIONS, **self.options})
        try:
            module = text if ready else _static_main(text, entry, shapes)
            loaded = self._backend.compile_and_load(module, [self._device], options)
        except (jax.errors.JaxRuntimeError, ir.MLIRError) as error:
            raise LoweringError(f"XLA cannot compile the module: {str(error)[:1500]}", "engine") from error
        with jax.enable_x64(True):
            for weight in weights:
                if id(weight) not in self._resident:
                    self._resident[id(weight)] = weight, _to_buffer(to_tensor(weight), self._device)
        is_wide = any(t.dtype.real.bits == 64 for t in (*arguments, *results))
        return Executable(loaded, self._device, [self._resident[id(weight)][1] for weight in weights], is_wide)


def _static_main(text: str, entry: str, shapes: Sequence[Sequence[Any]]) -> Any:
    """XLA runs only `main`, and only at static shapes: this calls `entry` from such a one, and refines the rest."""
    with make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(text)
        symbols = ir.SymbolTable(module.operation)
        if entry not in symbols:
            raise LoweringError(f"the module has no function '{entry}'", "engine")
        function = symbols[entry]
        for other in list(module.body.operations):
            if other != function and other.name.value == "main":
                symbols.erase(other)
        ir.SymbolTable.set_symbol_name(function, "entry of main")
        for other in module.body.operations:
            ir.SymbolTable.set_visibility(other, "private")
        static = [
            ir.RankedTensorType.get(list(shape), type.element_type)
            for shape, type in zip(shapes, function.type.inputs, strict=True)
        ]
        main = ir.Module.parse(_caller(static, function.type)).body.operations[0]
        module.body.append(main)
        try:
            return jax_mlir.refine_polymorphic_shapes(
                module_to_bytecode(module),
                enable_shape_assertions=True,
                validate_static_shapes=True,
                enable_shardy=True,
            )
        except jax.errors.JaxRuntimeError as error:
            if "the two sides are" in str(error):
                raise ArgumentError(str(error)) from None
            raise


def _caller(static: Sequence[Any], callee: Any) -> str:
    def listed(items: Any) -> str:
        return ", ".join(map(str, items))

    inputs, results = listed(callee.inputs), listed(callee.results)
    pairs = enumerate(zip(static, callee.inputs, strict=True))
    lines = [f"%in{i} = stablehlo.convert %arg{i} : ({given}) -> {taken}" for i, (given, taken) in pairs]
    outputs = listed(f"%out{i}" for i in range(len(callee.results)))
    call = f'func.call @"entry of main"({listed(f"%in{i}" for i in range(len(static)))}) : ({inputs}) -> ({results})'
    lines += [f"{outputs} = {call}", f"return {outputs} : {results}"] if outputs else [call, "return"]
    head = f"func.func @main({listed(f'%arg{i}: {type}' for i, type in enumerate(static))}) -> ({results})"
    body = "\n".join(lines)
    return f'{head} {{\n{body}\n}}\nfunc.func private @"entry of main"({inputs}) -> ({results})'


def _to_buffer(tensor: torch.Tensor, device: Any) -> Any:
    if tensor.data_ptr() % _ALIGNMENT:
        tensor = tensor.clone()
    return _jax.dlpack_managed_tensor_to_buffer(torch.utils.dlpack.to_dlpack(tensor), device, None, None, _DLPACK_CPU)


class Executable:
    def __init__(self, loaded: Any, device: Any, weights: list[Any], is_wide: bool) -> None:
        self._loaded, self._device, self._weights, self._is_wide = loaded, device, weights, is_wide

    def __call__(self, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with jax.enable_x64(True) if self._is_wide else contextlib.nullcontext():
            buffers = self._weights + [_to_buffer(argument, self._device) for argument in arguments]
            results = self._loaded.execute_sharded(buffers).disassemble_into_single_device_arrays()
            return [
                torch.utils.dlpack.from_dlpack(_jax.buffer_to_dlpack_managed_tensor(shards[0])) for shards in results
            ]
