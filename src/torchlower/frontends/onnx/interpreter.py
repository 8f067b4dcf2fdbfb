"""Runs an ONNX graph node by node, on tensors that record what is done with them."""

import dataclasses
import graphlib
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto

from torchlower.errors import Location, Problem, UnsupportedError
from torchlower.frontends.onnx import operators, patterns, registry  # noqa: F401  (`operators` fills the registry)
from torchlower.frontends.onnx.element_types import CARRIERS, onnx_type
from torchlower.frontends.onnx.model import Model, domain_of, opsets_of
from torchlower.frontends.onnx.tracing.control import UnevenError
from torchlower.frontends.onnx.tracing.recording import current
from torchlower.frontends.onnx.tracing.tensor import Tensor, constant
from torchlower.frontends.onnx.tracing.values import UndecidedError

_DEEPEST = 48  # calls of functions and subgraphs within one another
FAILED: Any = object()  # stands for the outputs of a node at fault, so that the other nodes can still be judged


class NodesError(Exception):
    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = list(dict.fromkeys(problems))


@dataclass(frozen=True)
class Scope:
    """The values that a graph or a function's body can name, and what its nodes mean."""

    model: Model
    opsets: Mapping[str, int]
    values: ChainMap[str, Any] = field(default_factory=ChainMap)
    attributes: Mapping[str, Any] = field(default_factory=dict)  # of the call, in a function's body
    caller: Location | None = None  # of a node that ONNX defines by other nodes, which the user never wrote
    depth: int = 0

    def run_graph(self, graph: GraphProto, given: Mapping[str, Any]) -> list[Any]:
        scope, problems = dataclasses.replace(self, values=self.values.new_child(), depth=self.depth + 1), []
        for name, stored in initializers(graph):
            try:
                scope.values[name] = given[name] if name in given else self.constant(stored)
            except UnsupportedError as error:
                scope.values[name] = FAILED
                problems.append(Problem(str(error)))
        scope.values.update(given)
        return scope._run_nodes(graph.node, [each.name for each in graph.output], problems)

    def constant(self, proto: Any) -> Tensor:
        code = getattr(proto, "values", proto).data_type
        return dataclasses.replace(constant(self.model.tensor(proto)), narrow_type=code if code in CARRIERS else None)

    def _run_nodes(self, nodes: Sequence[NodeProto], outputs: Sequence[str], problems: list[Problem]) -> list[Any]:
        recording = current()
        outer = recording.location
        for node in in_order(nodes):
            location = recording.location = self.caller or locate(node)
            try:
                results = self._run(node)
            except UndecidedError as error:
                error.location = error.location or location
                error.others += problems
                raise
            except Exception as error:
                results = [FAILED] * len(node.output)
                problems += error.problems if isinstance(error, NodesError) else [self._problem(node, location, error)]
            self.values.update({name: result for name, result in zip(node.output, results, strict=False) if name})
        recording.location = outer
        problems += [Problem(f"no node gives the output '{name}'") for name in outputs if name not in self.values]
        if problems:
            raise NodesError(problems)
        return [self.values[name] for name in outputs]

    def _problem(self, node: NodeProto, location: Location, error: Exception) -> Problem:
        operands = [x for name in node.input if isinstance(x := self.values.get(name), Tensor | list)]
        is_foreseen = isinstance(error, UnsupportedError | UnevenError)
        reason = str(error) if is_foreseen else f"its inputs or attributes do not fit ({type(error).__name__}: {error})"
        return Problem(reason, location, f"({', '.join(map(str, operands))})")

    def _run(self, node: NodeProto) -> Sequence[Any]:
        domain = domain_of(node)
        local = next((f for f in self.model.proto.functions if _is_called_by(f, node)), None)
        found = registry.find(domain, node.op_type, self.opsets.get(domain, 1))
        if not (local or found or _definition(node, self.opsets)):
            raise UnsupportedError(f"the operator is not supported{f' in the domain {domain}' if domain else ''}")
        if missing := [name for name in node.input if name and name not in self.values]:
            raise UnsupportedError(f"nothing gives its input '{missing[0]}'")
        if self.depth > _DEEPEST:
            raise UnsupportedError("functions call one another without end")
        inputs = [self.values[name] if name else None for name in node.input]
        attributes = self._attributes(node.attribute)
        if local:
            return self._call(local, node, inputs, self._attributes(local.attribute_proto) | attributes, self.caller)
        results = self._apply(found, node, inputs, attributes) if found else NotImplemented
        if results is NotImplemented:
            return self._expand(node, inputs, attributes)
        if any(node.output[len(results) :]):
            raise UnsupportedError(f"it gives {len(results)} outputs here, and the node names {len(node.output)}")
        return results

    def _apply(self, found: registry.Operator, node: NodeProto, inputs: list[Any], attributes: dict[str, Any]) -> Any:
        if "outputs" in found.signature.parameters:
            attributes = {**attributes, "outputs": [bool(name) for name in node.output]}
        while inputs and inputs[-1] is None and not node.input[len(inputs) - 1]:
            inputs = inputs[:-1]
        try:
            found.signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise UnsupportedError(f"its inputs and attributes are not supported: {error}") from None
        if any(x is FAILED for x in inputs) or any(self.values.get(name) is FAILED for name in _captured(node)):
            return self._skip(node)
        result = found.function(*inputs, **attributes)
        if result is NotImplemented or isinstance(result, tuple):
            return result
        return [patterns.recognized(result) if isinstance(result, Tensor) and not self.caller else result]

    def _skip(self, node: NodeProto) -> list[Any]:
        """A node that follows one at fault. Its subgraphs may hold more."""
        for graph in subgraphs(node):
            self.run_graph(graph, {each.name: FAILED for each in graph.input})
        return [FAILED] * len(node.output)

    def _call(
        self,
        function: FunctionProto,
        node: NodeProto,
        inputs: Sequence[Any],
        attributes: Mapping[str, Any],
        caller: Location | None,
    ) -> list[Any]:
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        opsets = {**self.opsets, **opsets_of(function)}
        scope = Scope(self.model, opsets, ChainMap(values), attributes, caller, self.depth + 1)
        wanted = [own for own, name in zip(function.output, node.output, strict=False) if name]
        results = iter(scope._run_nodes(function.node, wanted, []))
        return [next(results, None) if name else None for name in node.output]

    def _expand(self, node: NodeProto, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
        """Runs the nodes by which ONNX defines the operator."""
        definition = _definition(node, self.opsets)
        if any(x is FAILED for x in inputs):
            return self._skip(node)
        if definition is None:
            raise UnsupportedError("this form of the operator is not supported")
        schema, version = definition
        if schema.has_function:
            body = schema.get_function_with_opset_version(version)
        else:
            whole = NodeProto(op_type=node.op_type, input=node.input, output=node.output)
            whole.attribute.extend(self._resolved(node.attribute))
            types = [_type_of(x).SerializeToString() for x in inputs]
            body = schema.get_context_dependent_function_with_opset_version(version, whole.SerializeToString(), types)
        defaults = self._attributes(
            [each.default_value for each in schema.attributes.values() if each.default_value.type]
        )
        return self._call(FunctionProto.FromString(body), node, inputs, {**defaults, **attributes}, current().location)

    def _resolved(self, attributes: Sequence[AttributeProto]) -> Iterator[AttributeProto]:
        for each in attributes:
            if not each.ref_attr_name:
                yield each
            elif each.ref_attr_name in self.attributes:
                yield onnx.helper.make_attribute(each.name, self.attributes[each.ref_attr_name], attr_type=each.type)

    def _attributes(self, attributes: Sequence[AttributeProto]) -> dict[str, Any]:
        own = {each.name: self._attribute(each) for each in attributes if not each.ref_attr_name}
        return own | {
            a.name: self.attributes[a.ref_attr_name] for a in attributes if a.ref_attr_name in self.attributes
        }

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return value.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [each.decode(errors="replace") for each in value]
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return self.constant(value)
            case AttributeProto.GRAPH:
                return lambda *arguments: self._run_subgraph(value, arguments)
        return value

    def _run_subgraph(self, graph: GraphProto, arguments: Sequence[Any]) -> list[Any]:
        if len(arguments) > len(graph.input):
            raise UnsupportedError(f"its graph takes {len(graph.input)} inputs, and is given {len(arguments)}")
        return self.run_graph(graph, {each.name: x for each, x in zip(graph.input, arguments, strict=False)})


def locate(node: NodeProto) -> Location:
    name = f"node '{node.name}'" if node.name else f"the node that gives '{next(filter(None, node.output), '')}'"
    return Location(f"{domain_of(node) or 'onnx'}.{node.op_type}", module_path=name)


def initializers(graph: GraphProto) -> list[tuple[str, Any]]:
    return [(x.name, x) for x in graph.initializer] + [(x.values.name, x) for x in graph.sparse_initializer]


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [each.g for each in node.attribute if each.type == AttributeProto.GRAPH and not each.ref_attr_name]


def _captured(node: NodeProto) -> Iterator[str]:
    """The names from outside that the node's subgraphs use."""
    for graph in subgraphs(node):
        own = {x.name for x in (*graph.input, *graph.initializer)} | {name for n in graph.node for name in n.output}
        used = [name for inner in graph.node for name in (*inner.input, *_captured(inner))]
        yield from (name for name in (*used, *(x.name for x in graph.output)) if name not in own)


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """The specification wants each node after those that it uses. Tools that edit graphs do not always keep to it."""
    makers = {name: position for position, node in enumerate(nodes) for name in node.output if name}
    needs = {at: [makers[x] for x in (*node.input, *_captured(node)) if x in makers] for at, node in enumerate(nodes)}
    if all(needed < position for position, all_needed in needs.items() for needed in all_needed):
        return list(nodes)
    try:
        return [nodes[position] for position in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise NodesError([Problem("it depends on its own output", locate(nodes[at])) for at in error.args[1]]) from None


def _is_called_by(function: FunctionProto, node: NodeProto) -> bool:
    return (function.name, domain_of(function), function.overload) == (node.op_type, domain_of(node), node.overload)


def _definition(node: NodeProto, opsets: Mapping[str, int]) -> tuple[Any, int] | None:
    """The operator's schema, and the opset of its definition by other operators, if it has one."""
    domain = domain_of(node)
    if not onnx.defs.has(node.op_type, version := opsets.get(domain, 1), domain):
        return None
    schema = onnx.defs.get_schema(node.op_type, version, domain)
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]
    return (schema, max((each for each in versions if each <= version), default=min(versions))) if versions else None


def _type_of(x: Any) -> onnx.TypeProto:
    if isinstance(x, list):
        element = onnx_type(x[0]) if x else TensorProto.FLOAT
        return onnx.helper.make_sequence_type_proto(onnx.helper.make_tensor_type_proto(element, None))
    if x is None:
        return onnx.TypeProto()
    return onnx.helper.make_tensor_type_proto(onnx_type(x), [n if isinstance(n, int) else None for n in x.shape])
