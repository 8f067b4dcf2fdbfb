"""Turns the operations of a parsed Torch-dialect function into the nodes of an ATen graph."""

import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from torchlower.errors import Location, UnsupportedError
from torchlower.frontends.pytorch.capture.building import Examples, example, is_surely_contiguous
from torchlower.frontends.torch_dialect.literals import Literals
from torchlower.frontends.torch_dialect.numbers import python_call
from torchlower.frontends.torch_dialect.vocabulary import (
    BOOL,
    ENUMERATIONS,
    FLOAT,
    INT,
    enumeration_number,
    split_tensor_type,
)

aten = torch.ops.aten

_PLACE = re.compile(r'"((?:[^"\\]|\\.)*)":(\d+):\d+')
_UNNAMED_FILE = "-"
_SYNONYMS = {
    "aten.size.int": aten.sym_size.int,
    "aten.numel": aten.sym_numel.default,
    "aten.index.Tensor_hacked_twin": aten.index.Tensor,
    "aten.index_put.hacked_twin": aten.index_put.default,
    "aten._unsafe_index_put.hacked_twin": aten.index_put.default,
    "valsem.aten.bernoulli.float": aten.bernoulli.p,
}
_UNCHANGED = ("tensor_static_info_cast", "derefine", "prim.unchecked_cast")
_ITEMS = ("item", "Int.Tensor", "Float.Tensor", "Bool.Tensor", "IntImplicit", "FloatImplicit", "ScalarImplicit")
_FROM_NUMBER = ("prim.NumToTensor.Scalar", "aten.tensor.int", "aten.tensor.float", "aten.tensor.bool")

# These compute on lists and on what is known about a tensor, so they leave nothing in the graph.
_EVALUATED: dict[str, Callable[..., Any]] = {
    "prim.ListConstruct": lambda *items: list(items),
    "prim.TupleConstruct": lambda *items: list(items),
    "prim.TupleIndex": operator.getitem,
    "aten.__getitem__.t": operator.getitem,
    "aten.len.t": len,
    "aten.add.t": operator.add,
    "aten.slice.t": lambda items, start, end, step: items[start:end:step],
    "aten.__is__": operator.is_,
    "aten.__isnot__": operator.is_not,
    "aten.dim": lambda x: example(x).ndim,
    "aten.is_floating_point": lambda x: example(x).is_floating_point(),
    "prim.dtype": lambda x: enumeration_number(example(x).dtype),
    "prim.layout": lambda _: enumeration_number(torch.strided),
    "prim.device": lambda _: torch.device("cpu"),
    "constant.device": lambda: torch.device("cpu"),
    "constant.none": lambda: None,
    "symbolic_int": lambda: None,
    "bind_symbolic_shape": lambda *_: None,
    "aten._assert_tensor_metadata": lambda *_: None,
}


@dataclasses.dataclass
class Reading:
    """What all the graphs of one function share."""

    examples: Examples
    literals: Literals
    functions: dict[str, Any]
    file: str
    location: Location = dataclasses.field(default_factory=Location)  # of the operation that is being read
    guards_before: int = 0  # how many guards there were when that operation started
    tensor_of: dict[fx.Node, fx.Node] = dataclasses.field(default_factory=dict)  # for a number read from a tensor


def body_of(operation: Any, region: int = 0) -> Any:
    return operation.regions[region].blocks[0]


def place_of(location: Any, file: str, operator: str = "") -> Location:
    """The source line that an MLIR location records, or else the line of the file itself."""
    place = _PLACE.search(str(location))
    if place is None:
        return Location(operator)
    return Location(operator, file if place[1] == _UNNAMED_FILE else place[1], int(place[2]))


def _name_of(operation: Any) -> str:
    name = operation.attributes["name"].value if operation.name == "torch.operator" else operation.name
    return name.removeprefix("torch.")


def _operands_within(operation: Any) -> Iterator[Any]:
    for inner in (inner for region in operation.regions for block in region.blocks for inner in block.operations):
        yield from inner.operands
        yield from _operands_within(inner)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, fx.Node) and isinstance(value.meta["val"], torch.Tensor)


class Interpreter:
    """Holds each MLIR value as a node, a Python constant, or a list of those."""

    def __init__(self, reading: Reading) -> None:
        self.graph = fx.Graph()
        self._reading = reading
        self._values: dict[Any, Any] = {}
        self._callers: list[str] = []

    def placeholder(self, name: str, value: Any) -> fx.Node:
        node = self.graph.placeholder(name)
        node.meta["val"] = value
        return node

    def given(self, placeholder: fx.Node, type: str) -> Any:
        """What an argument of the function is to its operations."""
        if placeholder.meta["val"] is None:
            return None
        return self._item(placeholder, type) if type in (BOOL, FLOAT) else placeholder

    def run(self, block: Any, arguments: Sequence[Any]) -> list[Any]:
        """Returns the operands of the block's last operation."""
        self._values.update(zip(block.arguments, arguments, strict=True))
        *operations, terminator = (each.operation for each in block.operations)
        for operation in operations:
            name = _name_of(operation)
            self._reading.location = place_of(operation.location, self._reading.file, name)
            self._reading.guards_before = self._reading.examples.count_guards()
            results = self._operation(name, operation, [self._values[operand] for operand in operation.operands])
            for result, value in zip(operation.results, results, strict=False):
                self._values[result] = self._as_declared(value, str(result.type))
        return [self._values[operand] for operand in terminator.operands]

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        return self._reading.examples.call(self.graph, target, args, kwargs, self._reading.location)

    def _operation(self, name: str, operation: Any, operands: list[Any]) -> Sequence[Any]:
        if name in _EVALUATED:
            return [_EVALUATED[name](*operands)]
        if name in _UNCHANGED:
            return operands
        if name.startswith("constant."):
            value = operation.attributes["value"].value
            return [bool(value) if name == "constant.bool" else value]
        if name.removeprefix("aten.") in _ITEMS:
            return [self._item(operands[0], str(operation.result.type))]
        if name in _FROM_NUMBER:
            return [self._call(aten.scalar_tensor.default, operands[0], dtype=self._type(operation.result)[1])]
        match name:
            case "vtensor.literal" | "tensor.literal":
                tensor = self._reading.literals.tensor(operation, *self._type(operation.result))
                return [self._reading.examples.constant(self.graph, tensor)]
            case "prim.ListUnpack" | "prim.TupleUnpack":
                return operands[0]
            case "aten.size":
                return [[self._call(aten.sym_size.int, operands[0], i) for i in range(example(operands[0]).ndim)]]
            case "copy.to_vtensor" | "copy.to_tensor":
                return [self._call(aten.clone.default, *operands)]
            case "overwrite.tensor.contents":
                return [self._call(aten.copy_.default, *reversed(operands))]
            case "runtime.assert":
                return self._assert(operands[0], operation.attributes["message"].value)
            case "aten._assert_scalar":
                return self._assert(*operands)
            case "func.call":
                return self._inline(operation.attributes["callee"].value, operands)
            case "prim.If":
                return self._if(operation, *operands)
            case "prim.Loop":
                return self._loop(operation, *operands)
        on_numbers = not any(_is_tensor(operand) or isinstance(operand, list) for operand in operands)
        if on_numbers and (call := python_call(name, operands)):
            return [self._call(call[0], *call[1])]
        return self._operator(_operator_named(name), operands)

    @staticmethod
    def _type(value: Any) -> tuple[Any, torch.dtype]:
        if (parts := split_tensor_type(str(value.type))) is None:
            raise UnsupportedError(f"its type {value.type} does not give a rank and an element type")
        return parts

    def _operator(self, target: OpOverload, operands: Sequence[Any]) -> Sequence[Any]:
        schema = target._schema
        if len(operands) > len(schema.arguments):
            raise UnsupportedError(f"it has {len(operands)} operands, but PyTorch's operator is {schema}")
        args, kwargs = [], {}
        for argument, value in zip(schema.arguments, operands, strict=False):
            for kind, members in ENUMERATIONS.items():
                if kind in str(argument.real_type) and isinstance(value, int):
                    if value not in members:
                        raise UnsupportedError(f"the {kind} with the number {value} is not supported")
                    value = members[value]
            if argument.kwarg_only:
                kwargs[argument.name] = value
            else:
                args.append(value)
        # The dialect's values have no strides, so any of them can be viewed.
        if target in (aten.view.default, aten._unsafe_view.default) and not is_surely_contiguous(example(args[0])):
            args[0] = self._call(aten.clone.default, args[0], memory_format=torch.contiguous_format)
        result = self._apart(self._call(target, *args, **kwargs))
        return result if len(schema.returns) > 1 else [result]

    def _apart(self, value: Any) -> Any:
        known = value.meta["val"] if isinstance(value, fx.Node) else None
        if not isinstance(known, tuple | list):
            return value
        return [
            None if item is None else self._apart(self._call(operator.getitem, value, i))
            for i, item in enumerate(known)
        ]

    def _as_declared(self, value: Any, type: str) -> Any:
        """The declared type is the truth: the dialect converts a result to it where PyTorch would give another."""
        parts = split_tensor_type(type)
        if parts is None or not _is_tensor(value):
            return value
        shape, dtype, traced = *parts, example(value)
        if len(shape) != traced.ndim:
            raise UnsupportedError(f"PyTorch gives it the shape {list(traced.shape)}, but its type is {type}")
        for declared, size in zip(shape, traced.shape, strict=True):
            if isinstance(size, int) and declared not in (None, size):
                raise UnsupportedError(f"PyTorch gives it the shape {list(traced.shape)}, but its type is {type}")
            if declared is not None:
                self._reading.examples.require(size == declared)
        return value if traced.dtype == dtype else self._call(aten._to_copy.default, value, dtype=dtype)

    def _item(self, tensor: Any, type: str) -> Any:
        if not _is_tensor(tensor):  # an argument that holds a size
            return tensor
        dtype = {BOOL: torch.bool, INT: torch.int64, FLOAT: torch.float64}.get(type, example(tensor).dtype)
        if tensor.op == "get_attr":
            return tensor.meta["attribute"].to(dtype).item()
        tensor = tensor if example(tensor).dtype == dtype else self._call(aten._to_copy.default, tensor, dtype=dtype)
        number = self._call(aten._local_scalar_dense.default, tensor)
        self._reading.tensor_of[number] = tensor
        return number

    def _assert(self, condition: Any, message: str) -> list[Any]:
        if self._reading.examples.require(example(condition)):
            self._node(aten._assert_scalar.default, (condition, message), None)
        return []

    def _inline(self, name: str, operands: Sequence[Any]) -> list[Any]:
        if name in self._callers or not self._reading.functions[name].regions[0].blocks:
            raise UnsupportedError(f"the function '{name}' calls itself or has no body")
        self._callers.append(name)
        results = self.run(body_of(self._reading.functions[name]), operands)
        self._callers.pop()
        return results

    def _node(self, target: Any, args: tuple[Any, ...], value: Any) -> fx.Node:
        node = self.graph.create_node("call_function", target, args)
        node.meta.update(val=value, location=self._reading.location)
        return node

    def _captured(self, operation: Any) -> list[fx.Node]:
        """The nodes that an operation's regions use from outside."""
        outer = [self._values[value] for value in _operands_within(operation) if value in self._values]
        return list(dict.fromkeys(leaf for leaf in pytree.tree_leaves(outer) if isinstance(leaf, fx.Node)))

    def _subgraph(
        self, carried: Sequence[fx.Node], captured: Sequence[fx.Node], body: Callable[..., Sequence[Any]]
    ) -> fx.Node:
        inner = Interpreter(self._reading)
        own = [inner.placeholder(node.name, self._like(node)) for node in carried]
        copies = {node: inner.placeholder(node.name, example(node)) for node in captured}
        inner._values = {key: pytree.tree_map_only(fx.Node, copies.get, known) for key, known in self._values.items()}
        inner._callers = self._callers
        results = body(inner, *own)
        if not all(map(_is_tensor, results)):
            raise UnsupportedError("only tensors can leave a branch or a loop whose condition is not known")
        inner.graph.output(tuple(results))
        node = self.graph.create_node("get_attr", "subgraph")
        node.meta.update(attribute=inner.graph, val=None)
        return node

    def _like(self, tensor: fx.Node) -> torch.Tensor:
        return self._reading.examples.tensor(example(tensor).shape, example(tensor).dtype)

    def _if(self, operation: Any, condition: Any) -> Sequence[Any]:
        if not isinstance(condition, fx.Node):
            return self.run(body_of(operation, 0 if condition else 1), [])
        captured = self._captured(operation)
        runs = [functools.partial(Interpreter.run, block=body_of(operation, i), arguments=[]) for i in (0, 1)]
        branches = [self._subgraph([], captured, run) for run in runs]
        results = tuple(map(self._like, branches[0].meta["attribute"].output_node().args[0]))
        return self._apart(self._node(torch.ops.higher_order.cond, (condition, *branches, captured), results))

    def _loop(self, operation: Any, limit: Any, enter: Any, *initial: Any) -> Sequence[Any]:
        block, tensor_of = body_of(operation), self._reading.tensor_of
        is_while = limit == 2**63 - 1 and enter in tensor_of and not list(block.arguments[0].uses)
        if not is_while or not all(map(_is_tensor, initial)):
            raise UnsupportedError("only a loop that carries tensors, and tests a tensor, is supported")

        def body(inner: Interpreter, _: fx.Node, *values: fx.Node) -> list[Any]:
            again, *following = inner.run(block, [None, *values])
            return [tensor_of.get(again), *following]

        carried, captured = [tensor_of[enter], *initial], self._captured(operation)
        graphs = [self._subgraph(carried, captured, part) for part in (lambda _, again, *__: [again], body)]
        results = tuple(map(self._like, carried))
        return self._apart(self._node(torch.ops.higher_order.while_loop, (*graphs, carried, captured), results))[1:]


def _operator_named(name: str) -> OpOverload:
    path = name.split(".")
    try:
        found = _SYNONYMS.get(name) or functools.reduce(getattr, [*path, "default"][:3], torch.ops)
    except (AttributeError, RuntimeError):
        found = None
    if not isinstance(found, OpOverload) or len(path) > 3 + (name in _SYNONYMS):
        raise UnsupportedError("PyTorch has no such operator; a custom one must be defined before the file is read")
    return found
