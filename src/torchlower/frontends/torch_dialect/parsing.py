"""MLIR's own parser, as IREE builds it, and what the reader asks about the operations that it gives."""

import re
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from torchlower.errors import Location, LoweringError, Problem, needs_extra

_DIAGNOSTIC_LENGTH = 1500  # characters; a diagnostic may print a whole weight
_PLACE = re.compile(r'"((?:[^"\\]|\\.)*)":(\d+):\d+')
_UNNAMED_FILE = "-"


def new_context(purpose: str) -> Any:
    with needs_extra("iree", purpose):
        from iree.compiler import ir
    context = ir.Context()
    context.allow_unregistered_dialects = True  # a user's hooks may have put operations of their own in the text
    return context


def bindings_of(context: Any) -> Any:
    """The `ir` module of whichever build of MLIR a context comes from."""
    for kind in type(context).__mro__:
        package, found, _ = kind.__module__.partition("._mlir_libs")
        if found and kind.__name__.endswith("Context"):
            return import_module(f"{package}.ir")
    raise LoweringError(f"context must be an ir.Context of MLIR's bindings, not a {type(context).__name__}", "options")


def parse_in(context: Any, source: str | bytes, file: str) -> Any:
    """An `ir.Module` of the context's own bindings."""
    ir = bindings_of(context)
    try:
        return ir.Module.parse(source, context)
    except ir.MLIRError as error:
        raise LoweringError(problems_of(error, file) or f"{file} is not valid MLIR", "read") from None


def parse(source: str | bytes, file: str, purpose: str) -> Any:
    """An `iree.compiler.ir.Module`."""
    return parse_in(new_context(purpose), source, file)


def problems_of(error: Any, file: str) -> list[Problem]:
    return [Problem(d.message[:_DIAGNOSTIC_LENGTH], place_of(d.location, file)) for d in error.error_diagnostics]


def place_of(location: Any, file: str, operator: str = "") -> Location:
    """The source line that an MLIR location records, or else the line of the file itself."""
    place = _PLACE.search(str(location))
    if place is None:
        return Location(operator)
    return Location(operator, file if place[1] == _UNNAMED_FILE else place[1], int(place[2]))


def body_of(operation: Any, region: int = 0) -> Any:
    return operation.regions[region].blocks[0]


def name_of(operation: Any) -> str:
    name = operation.attributes["name"].value if operation.name == "torch.operator" else operation.name
    return name.removeprefix("torch.")


def operations_within(operation: Any) -> Iterator[Any]:
    for inner in (inner for region in operation.regions for block in region.blocks for inner in block.operations):
        yield inner.operation
        yield from operations_within(inner)


def functions_of(module: Any) -> dict[str, Any]:
    operations = (each.operation for each in module.body.operations)
    return {each.attributes["sym_name"].value: each for each in operations if each.name == "func.func"}


def is_public(function: Any) -> bool:
    return "sym_visibility" not in function.attributes or function.attributes["sym_visibility"].value == "public"
