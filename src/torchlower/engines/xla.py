"""Compiles StableHLO text with XLA, and runs it on PyTorch's own memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.extend import backend as jax_backend
from jax.extend import mlir as jax_mlir
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context, module_to_bytecode

from torchlower.engines import Held
from torchlower.engines.annotations import annotate_main
from torchlower.engines.xla_memory import Shared, abandon, from_buffer, readable, to_buffer, writable
from torchlower.errors import ArgumentError, LoweringError
from torchlower.ir import TensorType
from torchlower.tensors import to_tensor

_OPTIONS = {"xla_allow_excess_precision": False}  # or a round trip through bf16 would be dropped
_LEAST_DONATED = 1 << 15  # bytes; less state than this stays where it is, and new values are copied to it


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
        held: Held | None = None,
    ) -> "Executable":
        held = held or Held()
        written = sum(arguments[at].numel * arguments[at].dtype.numpy.itemsize for at in held.updates)
        held = held if written >= _LEAST_DONATED else Held(held.count)
        aliases = {len(weights) + at: f"tf.aliasing_output = {result} : i32" for at, result in held.updates.items()}
        shapes = [*(weight.shape for weight in weights), *(argument.shape for argument in arguments)]
        ready = entry == "main" and "?x" not in text and "@shape_assertion" not in text
        options = jax_backend.get_compile_options(1, 1, env_options_overrides={**_OPTIONS, **self.options})
        try:
            module = annotate_main(text, aliases) if ready else _static_main(text, entry, shapes, aliases)
            loaded = self._backend.compile_and_load(module, [self._device], options)
        except (jax.errors.JaxRuntimeError, ir.MLIRError) as error:
            raise LoweringError(f"XLA cannot compile the module: {str(error)[:1500]}", "engine") from error
        with jax.enable_x64(True):
            for weight in weights:
                if id(weight) not in self._resident:
                    self._resident[id(weight)] = weight, to_buffer(to_tensor(weight), self._device)
        is_wide = any(t.dtype.real.bits == 64 for t in (*arguments, *results))
        buffers = [self._resident[id(weight)][1] for weight in weights]
        return Executable(loaded, self._device, buffers, is_wide, held)


def _static_main(text: str, entry: str, shapes: Sequence[Sequence[Any]], aliases: Mapping[int, str]) -> Any:
    """XLA runs only `main`, and only at static shapes: this makes `entry` such a one."""
    with make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(text)
        functions = {function.name.value: function for function in module.body.operations if hasattr(function, "type")}
        if entry not in functions:
            raise LoweringError(f"the module has no function '{entry}'", "engine")
        main = functions.pop(entry)
        for other in functions.values():
            if "sym_visibility" not in other.attributes or other.visibility.value != "private":
                other.erase()
        ir.SymbolTable.set_symbol_name(main, "main")
        with ir.InsertionPoint.at_block_begin(main.entry_block):
            for argument, shape in zip(main.arguments, shapes, strict=True):
                static = ir.RankedTensorType.get(list(shape), argument.type.element_type)
                if static != argument.type:
                    relaxed = ir.Operation.create("stablehlo.convert", [argument.type], [argument])
                    argument.replace_all_uses_except(relaxed.result, relaxed)
                    argument.set_type(static)
        inputs = [argument.type for argument in main.arguments]
        if aliases:
            marks = [f"{{{aliases[at]}}}" if at in aliases else "{}" for at in range(len(inputs))]
            main.attributes["arg_attrs"] = ir.Attribute.parse(f"[{', '.join(marks)}]")
        main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, main.type.results))
        bytecode = module_to_bytecode(module)
    try:
        return jax_mlir.refine_polymorphic_shapes(
            bytecode, enable_shape_assertions=True, validate_static_shapes=True, enable_shardy=True
        )
    except jax.errors.JaxRuntimeError as error:
        if "the two sides are" in str(error):
            raise ArgumentError(str(error)) from None
        raise


class Executable:
    def __init__(self, loaded: Any, device: Any, weights: list[Any], is_wide: bool, held: Held) -> None:
        self._loaded, self._device, self._weights, self._is_wide = loaded, device, weights, is_wide
        self._held = held
        self._bound: tuple[list[int], list[Shared | None]] = [], []  # the held tensors' addresses and buffers

    def __call__(self, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if not self._is_wide:
            return self._run(arguments)
        with jax.enable_x64(True):
            return self._run(arguments)

    def _run(self, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        device, count, buffers = self._device, self._held.count, list(self._weights)
        if count:
            shared = self._share(arguments[:count])
            buffers += [s.buffer if s else to_buffer(x, device) for s, x in zip(shared, arguments, strict=False)]
        for argument in arguments[count:]:
            buffers.append(to_buffer(argument, device))
        if self._held.updates:
            return self._overwrite(arguments, shared, buffers)
        results = self._loaded.execute_sharded(buffers).disassemble_into_single_device_arrays()
        return [from_buffer(shards[0]) for shards in results]

    def _share(self, tensors: Sequence[torch.Tensor]) -> list[Shared | None]:
        addresses, shared = self._bound
        if addresses != [Shared.losses, *map(torch.Tensor.data_ptr, tensors)]:
            updates = self._held.updates
            shared = [(writable if at in updates else readable)(x, self._device) for at, x in enumerate(tensors)]
            self._bound = [Shared.losses, *map(torch.Tensor.data_ptr, tensors)], shared
        return shared

    def _overwrite(self, arguments: Sequence[torch.Tensor], shared: list[Any], buffers: list[Any]) -> list[Any]:
        donated = [(at, result) for at, result in self._held.updates.items() if shared[at]]
        try:
            results = self._loaded.execute_sharded(buffers).disassemble_into_single_device_arrays()
            for at, result in donated:
                shared[at].buffer = results[result][0]
            results[0][0].block_until_ready()  # the results of one call become ready together
        except BaseException as error:
            if not any(buffers[len(self._weights) + at].is_deleted() for at, _ in donated):
                raise
            for at, _ in donated:
                abandon(arguments[at])
            raise RuntimeError(
                f"the call failed while it was overwriting its state, which is no longer good and now holds NaN or 0; "
                f"load a checkpoint before going on. The cause was {type(error).__name__}: {error}"
            ) from error
        for at, result in donated:
            results[result] = arguments[at]
        return [from_buffer(result[0]) if type(result) is list else result for result in results]
