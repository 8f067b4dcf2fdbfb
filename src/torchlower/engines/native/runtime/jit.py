"""From LLVM IR to an object file, and from that to functions in this process."""

import base64
import contextlib
import ctypes
import functools
import itertools
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from llvmlite import binding

from torchlower.engines.cache import cached, versions
from torchlower.engines.native.codegen.language import Module
from torchlower.engines.native.processor import host
from torchlower.engines.native.runtime import library, llvm, pool

_LINES_PER_PROCESS = 8000  # of LLVM IR; fewer compile in little more time than Python takes to start

_libraries = itertools.count()


def _features(module: Module) -> str:
    signs = ("+", module.processor.features), ("-", module.processor.missing)
    return ",".join(sign + name for sign, names in reversed(signs) for name in sorted(names))


def _target(module: Module) -> tuple[str, str, str]:
    return module.processor.triple, module.processor.cpu, _features(module)


def object_code(module: Module, prefix: str | None = None) -> bytes:
    return llvm.object_code(module.text() if prefix is None else _private(module.text(), prefix), *_target(module))


def renamed(text: str, prefix: str) -> str:
    return text.replace("torchlower_", prefix)


def _private(text: str, prefix: str) -> str:
    """Renames and hides what a module exports, so that several programs can be linked into one."""
    return renamed(re.sub(r"^define (?=\w+ @torchlower_)", "define hidden ", text, flags=re.MULTILINE), prefix)


def _in_another_process(text: str, target: Sequence[str]) -> bytes | None:
    environment = {**os.environ, "PYTHONPATH": str(Path(binding.__file__).parents[2])}
    command = [sys.executable, "-P", "-S", llvm.__file__, *target]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        return subprocess.run(command, input=text.encode(), capture_output=True, check=True, env=environment).stdout
    return None


def object_files(module: Module) -> list[bytes]:
    """`llvmlite` compiles one module at a time, so other processes take parts of a large one if they can."""
    has_python = Path(sys.executable or "").name.startswith("python")  # and not an application that embeds it
    count = min(module.lines // _LINES_PER_PROCESS, torch.get_num_threads(), host().cores)
    if count < 2 or not has_python:
        return [object_code(module)]
    (own, *others), target = module.parts(count), _target(module)
    with ThreadPoolExecutor(len(others)) as threads:
        codes = threads.map(_in_another_process, others, itertools.repeat(target))
        first = llvm.object_code(own, *target)
        return [first, *(code or llvm.object_code(text, *target) for code, text in zip(codes, others, strict=True))]


@functools.cache
def _jit() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # The older linker maps each section apart, and aborts if they land further apart than an offset can reach.
    return binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def load(module: Module, symbols: Sequence[str], imports: Mapping[str, int] | None = None) -> Any:
    """Gives the addresses of `symbols` by name. The code stays loaded for as long as what this returns is alive."""

    def link(files: Sequence[bytes]) -> Any:
        builder = binding.JITLibraryBuilder().add_current_process()
        for code in files:
            builder.add_object_img(code)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        for symbol in symbols:
            builder.export_symbol(symbol)
        return builder.link(_jit(), f"torchlower{next(_libraries)}")

    def build() -> tuple[Any, Any]:
        files = object_files(module)
        return link(files), lambda: b" ".join(map(base64.b64encode, files))

    key = ["native objects", versions("llvmlite"), *_target(module), module.text()]
    return cached(key, build, lambda stored: link([*map(base64.b64decode, stored.split())]))


def function(address: int, parameters: int, *, returns: bool = False) -> Any:
    """It releases the GIL while it runs."""
    return ctypes.CFUNCTYPE(ctypes.c_int64 if returns else None, *[ctypes.c_void_p] * parameters)(address)


@functools.cache
def runtime() -> Mapping[str, int]:
    """The addresses of the library's functions. Its workers never end, so it is never unloaded, not even at exit."""
    loaded = load(library.library(host()), library.SYMBOLS)
    loaded.detach()
    return {symbol: loaded[symbol] for symbol in library.SYMBOLS}


@functools.cache
def shared_pool() -> int:
    """The address of the pool that all compiled functions use. It is never freed, for the same reason."""
    allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("calloc", ctypes.CDLL(None)))
    address = allocate(1, 8 * pool.POOL_WORDS + pool.POOL_ALIGNMENT)
    address += -address % pool.POOL_ALIGNMENT
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=functools.partial(function(runtime()[library.FORGET_WORKERS], 1), address))
    return int(address)
