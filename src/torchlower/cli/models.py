"""Finds the model that a command line names."""

import contextlib
import dataclasses
import importlib.machinery
import importlib.util
import inspect
import logging
import os
import re
import sys
import traceback
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import click
import torch
from torch.export import ExportedProgram

from torchlower.cli import hub
from torchlower.cli.cases import Case, parameters_on_meta
from torchlower.errors import Location
from torchlower.frontends.pytorch.capture.locations import users_line

_NEVER_SAFE = re.compile(r"(^|/)data/(aotinductor/|constants/(custom|opaque)_obj_)")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".mlir", ".safetensors", ".json")


def find(name: str, *, trust: bool = False, meta: bool = False) -> Case:
    file, _, attribute = name.rpartition(":")
    if file.lower().endswith(".py"):
        return _from_python(_existing(file), attribute, meta)
    if name.lower().endswith(".py"):
        raise click.UsageError(f"name the function that makes the model too, as in {name}:build")
    if name.lower().endswith(".pt2"):
        if meta:
            raise click.UsageError("--meta is for a model that is built here; a .pt2 file has its weights")
        return Case(_from_archive(_existing(name), trust))
    if name.lower().endswith(".onnx"):
        if meta:
            raise click.UsageError("--meta is for a model that is built here; an ONNX file has its weights")
        return Case(_existing(name))
    if Path(name).is_dir() or (
        _HUB_NAME.fullmatch(name) and not (name.endswith(_FILE_SUFFIXES) or Path(name).exists())
    ):
        return hub.find(name, meta)
    state = "is not a model" if Path(name).exists() else "does not exist"
    raise click.UsageError(
        f"{name} {state}; a model is a .pt2 or .onnx file, file.py:function, or a Hugging Face name or folder"
    )


def _existing(name: str) -> Path:
    if not Path(name).is_file():
        raise click.UsageError(f"there is no file {name}")
    return Path(name)


def _from_python(path: Path, attribute: str, meta: bool) -> Case:
    # As `python file.py` and `python -m` would, so that the file can import its neighbours and its own package.
    sys.path[:0] = [folder for folder in (str(path.resolve().parent), os.getcwd()) if folder not in sys.path]
    name = path.stem if path.stem not in sys.modules and path.stem.isidentifier() else "torchlower_model_file"
    loader = importlib.machinery.SourceFileLoader(name, str(path.resolve()))
    spec = importlib.util.spec_from_file_location(name, loader.path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with _running(path), parameters_on_meta() if meta else contextlib.nullcontext():
        loader.exec_module(module)
        if not hasattr(module, attribute):
            defined = [n for n, value in vars(module).items() if getattr(value, "__module__", None) == name]
            raise click.UsageError(f"{path} has no '{attribute}'; it defines {', '.join(defined) or 'no function'}")
        found = getattr(module, attribute)
        return _as_case(found() if _is_factory(found) else found, f"{path}:{attribute}")


@contextlib.contextmanager
def _running(path: Path) -> Iterator[None]:
    try:
        yield
    except click.ClickException:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
        place = Location("", *users_line("".join(traceback.format_list(frames))))
        where = "" if isinstance(error, SyntaxError) else f"\n    {place}"
        raise click.ClickException(f"{path} raised {type(error).__name__}: {error}{where}") from error


def _is_factory(found: Any) -> bool:
    """A function that needs arguments is taken to be the model itself."""
    if isinstance(found, torch.nn.Module | ExportedProgram) or not callable(found):
        return False
    try:
        inspect.signature(found).bind()
    except (TypeError, ValueError):
        return isinstance(found, type)
    return True


def _as_case(made: Any, origin: str) -> Case:
    fields = [field.name for field in dataclasses.fields(Case)]
    match made:
        case {"model": _} if made.keys() <= set(fields):
            case = Case(**made)
        case (model, Mapping() as kwargs):
            case = Case(model, (), kwargs)
        case (_, *rest) if len(rest) < len(fields):
            case = Case(*made)
        case _:
            case = Case(made)
    models = list(case.model.values()) if isinstance(case.model, Mapping) else [case.model]
    if not (models and all(map(callable, models)) and isinstance(case.kwargs or {}, Mapping)):
        raise click.UsageError(
            f"{origin} must give a model, (model, args), (model, args, kwargs), or a dict with the keys "
            f"{', '.join(fields)}; it gave a {type(made).__name__}"
        )
    args = (case.args,) if isinstance(case.args, torch.Tensor) else tuple(case.args or ())
    return dataclasses.replace(case, args=args, kwargs=dict(case.kwargs or {}))


def _from_archive(path: Path, trust: bool) -> ExportedProgram:
    try:
        with zipfile.ZipFile(path) as archive:
            unsafe = [name for name in archive.namelist() if _NEVER_SAFE.search(name.lower())]
    except zipfile.BadZipFile:
        raise click.ClickException(f"{path} is truncated, or is not a file that torch.export.save wrote") from None
    remedy = "if you trust whoever made it, add --trust"
    if unsafe and not trust:
        raise click.ClickException(f"{path} holds a pickled object or compiled code ({unsafe[0]}); {remedy}")
    restricted = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    causes = _Causes()
    logger = logging.getLogger("torch.export")
    logger.addFilter(causes)
    try:
        with mock.patch.dict(os.environ, {} if trust else restricted), path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        cause = next(iter(causes.errors), error)
        while cause.__cause__ is not None:
            cause = cause.__cause__
        if "Weights only load failed" in str(cause):
            raise click.ClickException(f"{path} holds a pickle of more than plain tensors; {remedy}") from error
        raise click.ClickException(f"PyTorch cannot load {path}: {type(cause).__name__}: {cause}") from error
    finally:
        logger.removeFilter(causes)


class _Causes(logging.Filter):
    """PyTorch logs why a file does not load, with a traceback, and raises something vaguer."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[BaseException] = []

    def filter(self, record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            self.errors.append(record.exc_info[1])
        return not record.exc_info
