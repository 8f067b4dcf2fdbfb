"""The order of the rewrites. Each may use what later ones remove, but nothing that earlier ones did."""

from torchlower.ir import Graph, Node, TensorType, Value, ops
from torchlower.ir.builder import building
from torchlower.ir.composites import is_composite
from torchlower.options import TargetOptions
from torchlower.passes.inline import inline_composites
from torchlower.passes.layout import channels_last
from torchlower.passes.quantized import integer_contractions, pack_nibbles
from torchlower.passes.rewrite import Replacement, inline, remove_dead_nodes, rewrite
from torchlower.passes.simplify import simplify
from torchlower.passes.split_complex import split_complex
from torchlower.targets.tosa.bitcasts import read_signs
from torchlower.targets.tosa.composites import lower_composites
from torchlower.targets.tosa.constants import fold_constants
from torchlower.targets.tosa.doubles import narrow_doubles
from torchlower.targets.tosa.expansion import expand
from torchlower.targets.tosa.floats import expand_floats
from torchlower.targets.tosa.longs import narrow_longs
from torchlower.targets.tosa.quantized import use_integer_operators
from torchlower.targets.tosa.ranks import limit_ranks
from torchlower.targets.tosa.selection import confine_indices, select_operators
from torchlower.targets.tosa.static import remove_empty_tensors, require_static, unroll_loops, wrap_custom_calls
from torchlower.targets.tosa.widening import widen
from torchlower.targets.tosa.wrapping import remove_unsigned


def legalize(graph: Graph, options: TargetOptions) -> Graph:
    require_static(graph)
    graph = lower_composites(wrap_custom_calls(graph))
    graph = _pair_complex_boundary(split_complex(graph))
    graph = channels_last(simplify(unroll_loops(graph)))
    if any(is_composite(node, "quantize", "dequantize") for node in graph.walk()):
        graph = use_integer_operators(integer_contractions(simplify(graph)))
    graph = remove_empty_tensors(inline_composites(pack_nibbles(graph), lambda _: False))

    graph = narrow_doubles(read_signs(_tidy(graph)), options.narrow_f64)
    graph = widen(_tidy(expand(graph)))
    graph = narrow_longs(_tidy(remove_unsigned(graph)))
    graph = confine_indices(expand_floats(simplify(graph)))
    if not options.assertions:
        graph = rewrite(graph, _drop_assertion)
    return simplify(select_operators(_tidy(limit_ranks(graph))))


def _tidy(graph: Graph) -> Graph:
    return simplify(fold_constants(simplify(graph)))


def _drop_assertion(node: Node, operands: list[Value]) -> Replacement:
    return [] if node.op == "assert" else None


def _pair_complex_boundary(graph: Graph) -> Graph:
    """A complex argument or result becomes a real one with a last axis of 2."""
    if not any(x.dtype.is_complex for x in (*graph.arguments, *graph.results)):
        return graph
    with building() as builder:

        def argument(x: Value) -> Value:
            if not x.dtype.is_complex:
                return builder.argument(x.type)
            pair = builder.argument(TensorType((*x.shape, 2), x.dtype.real))
            return ops.make_complex(pair[..., 0], pair[..., 1])

        results = inline(graph, list(map(argument, graph.arguments)))
        paired = [ops.stack([ops.real(x), ops.imag(x)], -1) if x.dtype.is_complex else x for x in results]
        return simplify(remove_dead_nodes(builder.finish(paired)))
