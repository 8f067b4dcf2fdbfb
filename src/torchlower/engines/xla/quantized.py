"""XLA has no quantized types, so StableHLO's own pass turns them into integer arithmetic first."""

import functools

from jax.extend.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

_PIPELINE = "builtin.module(func.func(stablehlo-legalize-quant-to-math))"
_register_passes = functools.cache(stablehlo.register_stablehlo_passes)


def has_quantized_types(text: str) -> bool:
    return "x!quant.uniform<" in text or "<!quant.uniform<" in text


def load_quant_dialect() -> None:
    """Into the current context. JAX does not register it, but a pass loads the dialects that it needs."""
    _register_passes()
    passmanager.PassManager.parse("builtin.module(vhlo-legalize-to-stablehlo)").run(ir.Module.create().operation)


def remove_quantized_types(module: ir.Module) -> None:
    passmanager.PassManager.parse(_PIPELINE).run(module.operation)
