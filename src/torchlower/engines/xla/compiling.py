"""From StableHLO text to a loaded executable."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend import backend as jax_backend
from jax.extend import mlir as jax_mlir
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context, module_to_bytecode

from torchlower.engines import cache
from torchlower.engines.annotations import annotate_main
from torchlower.engines.engine import Code
from torchlower.engines.xla import cluster
from torchlower.engines.xla.callbacks import has_handled_calls, load_with_callbacks
from torchlower.engines.xla.quantized import has_quantized_types, load_quant_dialect, remove_quantized_types
from torchlower.errors import ArgumentError, LoweringError

_OPTIONS = {"xla_allow_excess_precision": False}  # or a round trip through bf16 would be dropped
_CPU_OPTIONS = {
    # The algebraic simplifier takes log(exp(x)) for x, (x + c) - c for x, and a product with a mask for a choice.
    # The mover of reshapes counts on it to tidy up, and without it piles up transposes until the compiler crashes.
    "xla_disable_hlo_passes": "algsimp,reshape-mover",
    # The library's fused operations lose NaN, saturate bytes and skip roundings. Its plain products do none of that.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}


def mesh_options(code: Code) -> dict[str, Any]:
    """For a CPU step that updates sharded state, where XLA sums whole gradients before it splits them.

    Joined into a few sums, those would all live at once. Barriers must last until the order of the work is chosen.
    """
    splits = code.partitioning.arguments if code.partitioning and code.device.type == "cpu" else ()
    if not splits or not any(any(splits[at]) for at in code.donated):
        return {}
    passes = _CPU_OPTIONS["xla_disable_hlo_passes"], "cpu-all-reduce-combiner", "cse_barrier_expander"
    return {"xla_disable_hlo_passes": ",".join(passes)}


def compile_text(
    text: str,
    entry: str,
    shapes: Sequence[Sequence[Any]],
    updates: Mapping[int, int],
    devices: Sequence[Any],
    options: Mapping[str, Any],
) -> Any:
    """`updates` has the result that may alias each donated argument."""
    cluster.refuse_forked_child()
    client = devices[0].client
    options = {**_OPTIONS, **(_CPU_OPTIONS if client.platform == "cpu" else {}), **options}
    aliases = {argument: f"tf.aliasing_output = {result} : i32" for argument, result in updates.items()}
    assignment = [[device.id for device in devices]]
    settings = jax_backend.get_compile_options(1, len(devices), assignment, env_options_overrides=options)
    settings.executable_build_options.use_shardy_partitioner = True
    is_on_host = len(devices) == 1 and client.platform == "cpu"
    calls_python = is_on_host and has_handled_calls(text)

    def build() -> Any:
        ready = (
            entry == "main" and "?x" not in text and "@shape_assertion" not in text and not has_quantized_types(text)
        )
        try:
            module = annotate_main(text, aliases) if ready else _static_main(text, entry, shapes, aliases)
            if calls_python:
                return load_with_callbacks(module, devices, settings), None
            loaded = client.compile_and_load(module, list(devices), settings)
        except (jax.errors.JaxRuntimeError, ir.MLIRError) as error:
            raise LoweringError(f"XLA cannot compile the module: {str(error)[:1500]}", "engine") from error
        return loaded, lambda: client.serialize_executable(loaded)

    flags = os.environ.get("XLA_FLAGS", "")
    if calls_python or not is_on_host or "xla_dump" in f"{flags}{options}":
        return build()[0]
    effort = settings.executable_build_options.optimization_level, jax.config.read("jax_disable_most_optimizations")
    key = [
        cache.versions("jax", "jaxlib"),
        flags,
        repr((sorted(options.items()), effort, entry, shapes, updates)),
        text,
    ]
    return cache.cached(key, build, lambda data: client.deserialize_executable(data, list(devices), settings))


def _static_main(text: str, entry: str, shapes: Sequence[Sequence[Any]], aliases: Mapping[int, str]) -> Any:
    """XLA runs only `main`, and only at static shapes: this makes `entry` such a one."""
    with make_ir_context(), ir.Location.unknown():
        if has_quantized_types(text):
            load_quant_dialect()
        module = ir.Module.parse(text)
        functions = {op.name.value: op for op in module.body.operations if op.operation.name == "func.func"}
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
            old = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else [()] * len(inputs)
            marks = [[*old[at], *ir.Attribute.parse(f"{{{aliases.get(at, '')}}}")] for at in range(len(inputs))]
            dictionaries = [ir.DictAttr.get({mark.name: mark.attr for mark in each}) for each in marks]
            main.attributes["arg_attrs"] = ir.ArrayAttr.get(dictionaries)
        main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, main.type.results))
        if has_quantized_types(text):
            remove_quantized_types(module)
        bytecode = module_to_bytecode(module)
    try:
        return jax_mlir.refine_polymorphic_shapes(
            bytecode, enable_shape_assertions=True, validate_static_shapes=True, enable_shardy=True
        )
    except jax.errors.JaxRuntimeError as error:
        if "the two sides are" in str(error):
            raise ArgumentError(str(error)) from None
        raise
