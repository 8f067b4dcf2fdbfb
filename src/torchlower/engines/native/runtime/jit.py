"""From LLVM IR to an object file, and from that to functions in this process."""

import ctypes
import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from llvmlite import binding

from torchlower.engines.cache import cached, versions
from torchlower.engines.native.codegen.language import Module
from torchlower.engines.native.processor import host
from torchlower.engines.native.runtime import library

_libraries = itertools.count()


def _features(module: Module) -> str:
    signs = ("+", module.processor.features), ("-", module.processor.missing)
    return ",".join(sign + name for sign, names in reversed(signs) for name in sorted(names))


def object_code(module: Module) -> bytes:
    """The generators do their own unrolling and hoisting, so the passes only turn variables into registers."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(module.processor.triple)
    machine = target.create_target_machine(module.processor.cpu, _features(module), reloc="pic", codemodel="small")
    parsed = binding.parse_assembly(module.text(), binding.create_context())
    parsed.data_layout = str(machine.target_data)
    parsed.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(0)))
    return machine.emit_object(parsed)


@functools.cache
def _jit() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # The older linker maps each section apart, and aborts if they land further apart than an offset can reach.
    return binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def load(module: Module, symbols: Sequence[str], imports: Mapping[str, int] | None = None) -> Any:
    """Gives the addresses of `symbols` by name. The code stays loaded for as long as what this returns is alive."""

    def link(code: bytes) -> Any:
        builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        for symbol in symbols:
            builder.export_symbol(symbol)
        return builder.link(_jit(), f"torchlower{next(_libraries)}")

    def build() -> tuple[Any, Any]:
        code = object_code(module)
        return link(code), lambda: code

    return cached(["native", versions("llvmlite"), module.processor.cpu, _features(module), module.text()], build, link)


def function(address: int, parameters: int, *, returns: bool = False) -> Any:
    """It releases the GIL while it runs."""
    return ctypes.CFUNCTYPE(ctypes.c_int64 if returns else None, *[ctypes.c_void_p] * parameters)(address)


@functools.cache
def runtime() -> Mapping[str, int]:
    """The addresses of the library's functions. Its workers never end, so it is never unloaded, not even at exit."""
    loaded = load(library.library(host()), library.SYMBOLS)
    loaded.detach()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function(loaded[library.FORGET_WORKERS], 0))
    return {symbol: loaded[symbol] for symbol in library.SYMBOLS}
