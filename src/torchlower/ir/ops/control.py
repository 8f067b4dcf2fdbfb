"""Branches, loops, assertions and composites. Their functions may use outer values freely."""

from collections.abc import Callable, Sequence
from typing import Any

from torchlower.errors import UnsupportedError
from torchlower.ir import sizes
from torchlower.ir.builder import current, trace_regions
from torchlower.ir.graph import Value
from torchlower.ir.ops.conversion import assume_shape, convert
from torchlower.ir.ops.movement import reshape
from torchlower.ir.ops.sources import Operand, constant
from torchlower.ir.sizes import Size
from torchlower.ir.types import DType, TensorType

Region = Callable[..., Sequence[Value]]


def _truth(predicate: Operand) -> Value:
    return reshape(convert(predicate, DType.BOOL), ())


def check(predicate: Operand, message: str) -> None:
    """Fails the call at run time unless the predicate holds."""
    current().emit("assert", [_truth(predicate)], {"message": message})


def cond(predicate: Operand, if_true: Region, if_false: Region) -> list[Value]:
    (first, second), captured = trace_regions([if_true, if_false], [])
    types = [", ".join(str(result.type) for result in region.results) for region in (first, second)]
    if types[0] != types[1]:
        raise UnsupportedError(f"the branches must give the same types, but give ({types[0]}) and ({types[1]})")
    return list(current().emit("cond", [_truth(predicate), *captured], {"if_true": first, "if_false": second}))


def while_loop(
    condition: Callable[..., Value], body: Region, initial: Sequence[Value], trip_count: Size | None = None
) -> list[Value]:
    def step(*carried: Value) -> list[Value]:
        results = zip(body(*carried), initial, strict=True)
        return [assume_shape(new, old.shape, "a loop must keep its shapes") for new, old in results]

    regions, captured = trace_regions(
        [lambda *carried: _truth(condition(*carried)), step], [value.type for value in initial]
    )
    attrs = {"condition": regions[0], "body": regions[1], "trip_count": trip_count}
    return list(current().emit("while", [*initial, *captured], attrs))


def repeat(count: Size, body: Region, initial: Sequence[Value]) -> list[Value]:
    """Runs `carried = body(i, *carried)` for `i` from 0 to `count - 1`."""
    count = sizes.normalize(count)
    if sizes.at_most(count, 0):
        return list(initial)
    results = while_loop(
        lambda i, *_: i < count, lambda i, *carried: [i + 1, *body(i, *carried)], [constant(0), *initial], count
    )
    return results[1:]


def composite(
    name: str, expansion: Callable[..., Any], operands: Sequence[Value], /, *, kept: bool = False, **attributes: Any
) -> Any:
    """`expansion(*operands)` as one node. Gives one value if the expansion does, and otherwise a list."""
    single = False

    def traced(*arguments: Value) -> Any:
        nonlocal single
        results = expansion(*arguments)
        single = isinstance(results, Value)
        return results

    (body,), captured = trace_regions([traced], [operand.type for operand in operands])
    attrs = {"name": name, "attributes": attributes, "body": body, "kept": kept}
    results = current().emit("composite", [*operands, *captured], attrs)
    return results[0] if single else list(results)


def custom_call(name: str, operands: Sequence[Value], types: Sequence[TensorType], **attributes: Any) -> list[Value]:
    attrs = {"name": name, "attributes": attributes, "types": tuple(types)}
    return list(current().emit("custom_call", operands, attrs))
