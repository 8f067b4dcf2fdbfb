"""Traces one call of a model with its cache, and makes the cache's buffers arguments of the function."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from torchlower.driver.failures import reporting
from torchlower.driver.frontend import Function, capture, to_function
from torchlower.errors import LoweringError
from torchlower.frontends.pytorch.capture.export import without_generated_code
from torchlower.frontends.pytorch.capture.repeated_calls import shorten_this_export
from torchlower.frontends.pytorch.rules.registry import result_shape, rule
from torchlower.generation.cache import cache_of
from torchlower.generation.conventions import ENCODED, FROM_ENCODER, Conventions
from torchlower.ir import DType, Graph, Node, Size, TensorType, Value, ops
from torchlower.ir.builder import building
from torchlower.ir.sizes import SizeSymbol
from torchlower.options import CompileOptions
from torchlower.passes.rewrite import Replacement, inline, remove_dead_nodes
from torchlower.signature import Slot

_LIBRARY = torch.library.Library("torchlower", "FRAGMENT")
_LIBRARY.define("cached(Tensor new, SymInt length, int layer, int side, bool is_cross) -> Tensor")
_CACHED, _MARK = torch.ops.torchlower.cached.default, "torchlower.cached"
CAPACITY = SizeSymbol("capacity of the cache")


@torch.library.register_fake("torchlower::cached", lib=_LIBRARY)
def _all_positions(new: torch.Tensor, length: int, *_: Any) -> torch.Tensor:
    batch, heads, _, width = new.shape
    return new.new_empty(batch, heads, length, width)


@rule(_CACHED)
def _mark(new: Value, _: Size, layer: int, side: int, is_cross: bool) -> Value:
    return ops.custom_call(_MARK, [new], [TensorType(result_shape(), new.dtype)], place=(is_cross, layer, side))[0]


class _TracedLayer(DynamicLayer):
    def __init__(self, number: int, past: Any, is_cross: bool = False) -> None:
        super().__init__()
        self._number, self._length, self._is_cross = number, past, is_cross

    def get_seq_length(self) -> Any:
        return self._length

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        self._length, self.is_initialized = self._length + keys.shape[2], True
        self.keys, self.values = (
            _CACHED(x, self._length, self._number, side, self._is_cross) for side, x in enumerate((keys, values))
        )
        return self.keys, self.values


class Call(torch.nn.Module):
    """Calls a module by keywords, and gives the fields of its output."""

    def __init__(self, model: torch.nn.Module, constants: Mapping[str, Any]) -> None:
        super().__init__()
        kinds: list[type] = []  # a trace would undo a change to an attribute
        self.model, self._constants, self._note_kind, self.output_kind = model, constants, kinds.append, kinds.pop

    def forward(self, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        shorten_this_export()
        output = self.model(**self._constants, **self.arguments(tensors), return_dict=True)
        self._note_kind(type(output))
        return self.fields(output)

    def arguments(self, tensors: Mapping[str, torch.Tensor]) -> Mapping[str, Any]:
        return tensors

    def fields(self, output: Any) -> dict[str, Any]:
        return dict(output.items())


class DecoderCall(Call):
    """In its graph, what each layer puts in its cache is marked."""

    def __init__(self, model: torch.nn.Module, constants: Mapping[str, Any], names: Conventions, layers: int) -> None:
        super().__init__(model, constants)
        self.conventions, self._layers = names, layers

    def arguments(self, tensors: Mapping[str, torch.Tensor]) -> Mapping[str, Any]:
        names, arguments = self.conventions, dict[str, Any](tensors)
        past = tensors[names.mask].shape[1] - names.new_tokens(tensors).shape[1]
        cache = cache_of([_TracedLayer(number, past) for number in range(self._layers)])
        if ENCODED in tensors:
            cross = cache_of([_TracedLayer(number, 0, is_cross=True) for number in range(self._layers)])
            cache, arguments[ENCODED] = EncoderDecoderCache(cache, cross), BaseModelOutput(tensors[ENCODED])
        return {**arguments, names.cache: cache, "use_cache": True}

    def fields(self, output: Any) -> dict[str, Any]:
        return {name: x for name, x in output.items() if name != self.conventions.cache and name not in FROM_ENCODER}


@dataclass(frozen=True)
class Traced:
    function: Function
    output_kind: type


def traced(call: Call, tensors: Mapping[str, torch.Tensor], options: CompileOptions) -> Traced:
    """Every size is dynamic, unless the model fixes it."""
    free = {name: dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for name, x in tensors.items()}
    with torch.inference_mode(False), torch.no_grad(), without_generated_code():
        program = capture(call, ({name: x.clone() for name, x in tensors.items()},), None, (free,))
    if written := [slot.name for slot in program.signature.results if slot.kind == "state"]:
        raise LoweringError(f"a generator keeps no state but the cache, and the model writes {written[0]}", "capture")
    with reporting(options, program):
        return Traced(to_function(program, options), call.output_kind())


def _marks(graph: Graph, is_cross: bool) -> list[Node]:
    """By layer, the keys before the values."""
    marks = [
        x
        for x in graph.nodes
        if x.op == "custom_call" and x["name"] == _MARK and x["attributes"]["place"][0] == is_cross
    ]
    if len({mark["attributes"]["place"] for mark in marks}) < len(marks):
        raise LoweringError("the model writes one layer of its cache twice in a call", "capture")
    return sorted(marks, key=lambda mark: mark["attributes"]["place"])


def cached_layers(function: Function, is_cross: bool) -> list[int]:
    return [mark["attributes"]["place"][1] for mark in _marks(function.graph, is_cross)[::2]]


def cross_attention_part(function: Function) -> Function:
    """From the same arguments to the keys and values of the encoder's states, which all steps share."""
    results = [mark.operands[0] for mark in _marks(function.graph, is_cross=True)]
    nodes = [node for node in function.graph.nodes if node.op != "assert"]
    graph = remove_dead_nodes(replace(function.graph, nodes=nodes, results=results))
    slots = tuple(Slot("output", f"cross[{at}]", x.type) for at, x in enumerate(results))
    return Function(graph, replace(function.signature, results=slots))


def with_cache_buffers(function: Function, in_halves: bool) -> Function:
    """Its first arguments are the buffers, as state, and then the results of the `cross_attention_part`."""
    graph, signature = function.graph, function.signature
    own, cross = _marks(graph, is_cross=False), _marks(graph, is_cross=True)
    if not own:
        raise LoweringError("the model puts no keys and values in its cache, so a generator cannot run it", "capture")
    state = [_buffer_slot(mark, in_halves) for mark in own]
    given = [Slot("input", f"cross[{at}]", mark.result.type) for at, mark in enumerate(cross)]
    with building() as builder:
        builder.graph.requirements = list(graph.requirements)
        buffers = {
            mark: builder.argument(slot.type) for mark, slot in zip([*own, *cross], [*state, *given], strict=True)
        }

        def attach(node: Node, operands: Sequence[Value]) -> Replacement:
            if node not in own:
                return buffers.get(node)
            (new,), length, stored = operands, node.result.shape[2], buffers[node].dtype
            bounded = new if stored is new.dtype else ops.clamp(new, -float(stored.finfo.max), float(stored.finfo.max))
            buffers[node] = ops.dynamic_update(buffers[node], bounded, [0, 0, length - new.shape[2], 0])
            return ops.convert(ops.narrow(buffers[node], 2, 0, length), new.dtype)

        results = inline(graph, [builder.argument(x.type) for x in graph.arguments], attach)
        graph = remove_dead_nodes(builder.finish([*(buffers[mark] for mark in own), *results]))
    arguments, results_slots = (*state, *given, *signature.arguments), (*state, *signature.results)
    return Function(graph, replace(signature, arguments=arguments, results=results_slots))


def _buffer_slot(mark: Node, in_halves: bool) -> Slot:
    (_, layer, side), type = mark["attributes"]["place"], mark.result.type
    dtype = DType.F16 if in_halves and type.dtype is DType.F32 else type.dtype
    return Slot(
        "state", f"{('keys', 'values')[side]}[{layer}]", TensorType(ops.replaced(type.shape, 2, CAPACITY), dtype)
    )
