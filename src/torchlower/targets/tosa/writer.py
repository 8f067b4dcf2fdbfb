"""Prints legal graphs in MLIR's generic form, which is the one that every TOSA tool parses."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchlower.errors import UnsupportedError
from torchlower.ir import DType, Graph, Node, TensorType
from torchlower.options import CompileOptions
from torchlower.targets.text import Text, quote, symbol
from torchlower.targets.tosa.operators import INT32_MAX, Verbatim
from torchlower.targets.writer import SSA, Writer, attribute, declared, listed, tensor_type, types_of

_EXTENSION_OF_TYPE = {DType.BF16: "bf16", DType.F8E4M3: "fp8e4m3", DType.F8E5M2: "fp8e5m2"}


def extensions_of(graph: Graph) -> set[str]:
    nodes = list(graph.walk())
    dtypes = {x.dtype for x in graph.arguments} | {x.dtype for node in nodes for x in node.results}
    names = {_EXTENSION_OF_TYPE[dtype] for dtype in dtypes & _EXTENSION_OF_TYPE.keys()}
    return names | {"controlflow" for node in nodes if node.regions}


def _attribute(value: Any) -> str:
    if isinstance(value, Verbatim):
        return value.text
    return f"array<i64: {listed(value)}>" if isinstance(value, tuple) else attribute(value)


class TosaWriter(Writer):
    def function(self, name: str, graph: Graph) -> None:
        arguments = [self.fresh(tensor_type(x.type)) for x in graph.arguments]
        types = listed(tensor_type(x.type) for x in graph.results)
        self.line(f"func.func {symbol(name)}({declared(arguments)}) -> ({types}) {{")
        with self.indented():
            results = self._body(graph, arguments)
            self.line(f"return {listed(results)} : {types}" if results else "return")
        self.line("}")

    def _body(self, graph: Graph, arguments: Sequence[SSA]) -> list[SSA]:
        """The serializer loses a result that is also an argument or another result, so each gets its own value."""
        results: list[SSA] = []
        for result in self.write_graph(graph, arguments):
            is_taken = result in arguments or result in results
            results += self.generic("tosa.identity", [result], [result.type]) if is_taken else [result]
        return results

    def translate(self, node: Node, operands: list[SSA]) -> SSA | Sequence[SSA]:
        types = [tensor_type(result.type) for result in node.results]
        match node.op:
            case "constant":
                return self._constant(node["value"])
            case "reshape":
                return self.generic(
                    "tosa.reshape",
                    [*operands, self._shape([size if isinstance(size, int) else -1 for size in node["shape"]])],
                    types,
                )
            case "custom_call":
                attributes = dict(node["attributes"])
                operands[1:1] = map(self._shape, attributes.pop("shapes", ()))
                entries = (f"{name} = {_attribute(value)}" for name, value in attributes.items() if name[0] != "_")
                return self.generic(node["name"], operands, types, listed(entries))
            case "assert":
                self._check(operands[0], node["message"])
                return []
            case "cond":
                return self._with_regions("tosa.cond_if", operands, types, [node["if_true"], node["if_false"]])
            case "while":
                carried = [operand.type for operand in operands]
                body = node["body"]
                passing_on = Graph(body.arguments, body.nodes, [*body.results, *body.arguments[len(types) :]])
                results = self._with_regions("tosa.while_loop", operands, carried, [node["condition"], passing_on])
                return results[: len(types)]
        raise UnsupportedError(f"'{node.op}' was not legalized for TOSA")

    def _constant(self, array: np.ndarray) -> SSA:
        type = tensor_type(TensorType(array.shape, DType.of(array)))
        return self.assign(type, '"tosa.const"() {values = ', array, f" : {type}}} : () -> ({type})")

    def _shape(self, sizes: Sequence[int]) -> SSA:
        values = f"values = dense<{f'[{listed(sizes)}]' if sizes else ''}> : tensor<{len(sizes)}xindex>"
        return self.generic("tosa.const_shape", [], [f"!tosa.shape<{len(sizes)}>"], values)[0]

    def _check(self, predicate: SSA, message: str) -> None:
        """TOSA has no assertion. This is an unused sum that overflows on failure.

        A compiler drops it. The reference model reports its operands, and one of them identifies the message.
        """
        code = 2**30 + zlib.crc32(message.encode(errors="replace")) % 2**29
        passed, failed, marker = (self._constant(np.array(number, np.int32)) for number in (0, INT32_MAX, code))
        chosen = self.generic("tosa.select", [predicate, passed, failed], [marker.type])
        labels = f"torchlower.check = {quote(message)}, torchlower.code = {code}"
        self.generic("tosa.add", [*chosen, marker], [marker.type], labels)

    def _with_regions(self, op: str, operands: list[SSA], types: list[str], regions: list[Graph]) -> list[SSA]:
        results = [self.fresh(type) for type in types]
        self.line(f'{f"{listed(results)} = " if results else ""}"{op}"({listed(operands)}) ({{')
        for at, region in enumerate(regions):
            if at:
                self.line("}, {")
            arguments = [self.fresh(tensor_type(x.type)) for x in region.arguments]
            self.line(f"^bb0({declared(arguments)}):")
            with self.indented():
                self.generic("tosa.yield", self._body(region, arguments), [])
        self.statement(f"}}) : ({types_of(operands)}) -> ({listed(types)})")
        return results


def write(functions: Mapping[str, Graph], options: CompileOptions) -> Text:
    writer = TosaWriter()
    extensions = sorted(set().union(*map(extensions_of, functions.values())))
    writer.line(f"module attributes {{torchlower.tosa_extensions = {attribute(extensions)}}} {{")
    with writer.indented():
        for name, graph in functions.items():
            writer.function(name, graph)
    writer.line("}")
    return writer.text
