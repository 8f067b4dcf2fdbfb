"""Sends each custom call that has a handler to Python."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context
from jaxlib.xla_client import DeviceList

from torchlower.ir.handlers import HANDLERS
from torchlower.targets.attributes import read_attribute
from torchlower.targets.text import quote


def has_handled_calls(text: str) -> bool:
    return any(f"call_target_name = {quote(name)}" in text for name in HANDLERS)


def _callback(call: Any) -> Callable[..., tuple[np.ndarray, ...]]:
    name, attributes = call.attributes["call_target_name"].value, read_attribute(str(call.attributes["backend_config"]))
    return lambda *operands: tuple(HANDLERS[name](operands, attributes))


def _row_major(values: Any) -> Any:
    orders = [list(reversed(range(value.type.rank))) for value in values]
    layouts = [f"dense<{order or ''}> : tensor<{len(order)}xindex>" for order in orders]
    return ir.Attribute.parse(f"[{', '.join(layouts)}]")


def load_with_callbacks(static_module: str | bytes, devices: Sequence[Any], settings: Any) -> Any:
    """Each call names its function by a position in the list that the executable is given."""
    callbacks: list[Callable[..., Any]] = []

    def redirect(op: Any) -> Any:
        if op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value in HANDLERS:
            callbacks.append(_callback(op))
            op.attributes["call_target_name"] = ir.StringAttr.get("xla_ffi_python_cpu_callback")
            op.attributes["backend_config"] = ir.Attribute.parse(f"{{index = {len(callbacks) - 1} : ui64}}")
            op.attributes["operand_layouts"] = _row_major(op.operands)
            op.attributes["result_layouts"] = _row_major(op.results)
        return ir.WalkResult.ADVANCE

    with make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(static_module)
        module.operation.walk(redirect)
        return devices[0].client.compile_and_load(module, DeviceList(tuple(devices)), settings, callbacks)
