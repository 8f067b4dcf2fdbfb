"""Finds the user's line for a node."""

import dataclasses
import functools
import linecache
import os
import re
import sys
from pathlib import Path
from types import FrameType

import torch
from torch import fx

from torchlower.errors import Location, ModuleCall
from torchlower.frontends.pytorch.capture.operators import ORIGINALS

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*(?:\n +(?!File ")(.*))?')
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[3]))
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
MODEL_ATTRIBUTE = "torchlower_model"
COMPOSITE_NAMES: dict[str, str] = {}  # by the full name of a module's class, which is all that export records


@functools.cache
def is_users_file(file: str) -> bool:
    return not file.startswith((*_LIBRARIES, "<eval_with_key>")) and os.path.dirname(file) != _STANDARD_LIBRARY


def users_frame(outermost: FrameType) -> str | None:
    """The innermost running frame of the user's code below `outermost`, as a traceback prints it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        file, line = frame.f_code.co_filename, frame.f_lineno
        if is_users_file(file):
            return f'File "{file}", line {line}, in {frame.f_code.co_name}\n    {linecache.getline(file, line).strip()}'
        frame = frame.f_back
    return None


def definition(model: object) -> str:
    """Where a function or a module's `forward` begins, as a traceback prints it."""
    code = getattr(getattr(model, "forward", model), "__code__", None)
    if code is None:
        return ""
    file, line = code.co_filename, code.co_firstlineno
    return f'File "{file}", line {line}, in {code.co_name}\n    {linecache.getline(file, line).strip()}'


@functools.lru_cache(maxsize=4096)
def users_line(stack_trace: str) -> tuple[str, int, str]:
    frames = _FRAME.findall(stack_trace)
    file, line, code = ([frame for frame in frames if is_users_file(frame[0])] or [("", 0, "")])[-1]
    return file, int(line), code.strip()


def model_path(path: str) -> str:
    """A parameter's or submodule's name as the user's model has it."""
    return path.partition(".")[2] if path.startswith(MODEL_ATTRIBUTE) else path


def operator_name(target: object) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return str(ORIGINALS.get(target, target))
    return str(getattr(target, "__name__", target))


def derived(location: Location, target: object) -> Location:
    """The location of an operator that stands for the one at `location`, or for a part of it."""
    operator, origin = operator_name(target), location.operator.rpartition(" from ")[2].rstrip(")")
    name = operator if origin in ("", operator) else f"{operator} (from {origin})"
    return dataclasses.replace(location, operator=name)


def locate(node: fx.Node) -> Location:
    if "location" in node.meta:
        return node.meta["location"]
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    path = model_path(next(reversed(modules.values()))[0]) if modules else ""
    name = operator_name(node.target) if node.op == "call_function" else ""
    stack = modules.items() if modules and COMPOSITE_NAMES else ()
    calls = tuple(ModuleCall(key, COMPOSITE_NAMES[kind]) for key, (_, kind) in stack if kind in COMPOSITE_NAMES)
    return Location(name, *users_line(node.meta.get("stack_trace") or ""), path, node.name, calls)
