"""MLIR's Python bindings, as IREE or JAX builds them: contexts, upstream passes, and edits to a function's edges."""

import dataclasses
from collections.abc import Collection, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torchlower.errors import LoweringError
from torchlower.frontends.torch_dialect.parsing import bindings_of, body_of, new_context, problems_of
from torchlower.frontends.torch_dialect.vocabulary import EXAMPLES
from torchlower.serialization.record import Entry, ModuleRecord
from torchlower.targets.target import Target


def context_for(target: Target, purpose: str) -> Any:
    if not (target.in_jaxlib and find_spec("jax")):
        return new_context(purpose)
    from jax.interpreters import mlir

    return mlir.make_ir_context()


def run_upstream(parsed: Any, name: str, options: str, anchors: Sequence[str], hint: str, file: str) -> None:
    """Runs one of the bindings' own passes in place. One that has no anchor runs wherever it can, as in `mlir-opt`."""
    ir = bindings_of(parsed.context)
    managers = import_module(f"{ir.__package__}.passmanager")
    spelt, failures = name + f"{{{options}}}" * bool(options), []
    for nest in [anchors] if anchors else [(), ("func.func",)]:
        pipeline = "".join(f"{anchor}(" for anchor in ("builtin.module", *nest)) + spelt + ")" * (len(nest) + 1)
        try:
            manager = managers.PassManager.parse(pipeline, parsed.context)
            break
        except ValueError as error:
            failures.append(str(error).strip().split("\n")[0])
    else:
        if "does not refer to a registered pass" not in failures[0]:
            raise LoweringError(f"'{name}' cannot be run so: {failures[0]}", "options")
        owner = ir.__package__.partition(".")[0]
        raise LoweringError(f"there is no pass or pipeline '{name}' in torchlower or in {owner}{hint}", "options")
    try:
        manager.run(parsed.operation)
    except ir.MLIRError as error:
        raise LoweringError(problems_of(error, file) or f"'{name}' failed", name) from None


def drop_edges(function: Any, arguments: Collection[int], results: Collection[int] = ()) -> None:
    """Removes arguments that nothing uses, and results, by their positions."""
    ir, block = bindings_of(function.context), body_of(function)
    with function.context, function.location:
        for position in sorted(arguments, reverse=True):
            block.erase_argument(position)
        end = block.operations[len(block.operations) - 1].operation
        returned = _without(end.operands, results)
        ir.Operation.create(end.name, operands=returned, loc=end.location, ip=ir.InsertionPoint(end))
        end.erase()
        type = ir.FunctionType.get([each.type for each in block.arguments], [each.type for each in returned])
        function.attributes["function_type"] = ir.TypeAttr.get(type)
        for name, positions in ((EXAMPLES, arguments), ("arg_attrs", arguments), ("res_attrs", results)):
            if name in function.attributes:
                function.attributes[name] = ir.ArrayAttr.get(_without(function.attributes[name], positions))


def without_slots(
    record: ModuleRecord, function: str, arguments: Collection[int], results: Collection[int] = ()
) -> ModuleRecord:
    """The record of a module after `drop_edges`, but for its text."""
    signature, entry = record.signatures[function], record.entries[function]
    gone = {signature.arguments[at].name for at in arguments if signature.arguments[at].kind == "input"}
    signature = dataclasses.replace(
        signature,
        arguments=tuple(_without(signature.arguments, arguments)),
        results=tuple(_without(signature.results, results)),
        inputs={name: tree for name, tree in signature.inputs.items() if name not in gone},
        positional=tuple(name for name in signature.positional if name not in gone),
    )
    resident = {slot.name for slot in signature.arguments[: signature.resident]}
    tensors = {name: tensor for name, tensor in record.tensors[function].items() if name in resident}
    entry = Entry(_without(entry.arguments, arguments), _without(entry.results, results))
    return dataclasses.replace(
        record,
        signatures={**record.signatures, function: signature},
        entries={**record.entries, function: entry},
        tensors={**record.tensors, function: tensors},
    )


def _without(items: Any, positions: Collection[int]) -> list[Any]:
    return [item for position, item in enumerate(items) if position not in positions]
