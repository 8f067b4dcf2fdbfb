"""The primitives that move elements, in the `tensor` dialect."""

import itertools
from collections.abc import Sequence

from torchlower.ir import Node, Shape, Size, TensorType, sizes
from torchlower.targets.linalg.function import FunctionWriter, Tensor
from torchlower.targets.linalg.scalars import type_of
from torchlower.targets.linalg.translations import translates
from torchlower.targets.writer import SSA, declared, listed, types_of

Groups = list[list[int]]


def _matching_groups(source: Shape, target: Shape) -> tuple[Groups, Groups] | None:
    """The finest split of both shapes into runs of axes with equal products, if the totals are provably equal."""
    if sizes.product(source) != sizes.product(target) or not (source and target):
        return None
    cuts = [(0, 0)]
    for i in range(1, len(source)):
        start, other = cuts[-1]
        run = sizes.product(source[start:i])
        ends = (j for j in range(other + 1, len(target)) if sizes.product(target[other:j]) == run)
        if (j := next(ends, None)) is not None:
            cuts.append((i, j))
    cuts.append((len(source), len(target)))
    before, after = ([list(range(a[k], b[k])) for a, b in itertools.pairwise(cuts)] for k in (0, 1))
    return before, after


@translates("reshape")
def _reshape(w: FunctionWriter, node: Node, x: Tensor) -> SSA | Tensor:
    result, source = node.result.type, x.type
    if x.splat:
        return Tensor(result, splat=x.splat)
    value = w.store(x)
    if source.numel == 1 == result.numel and 0 in (source.rank, result.rank):
        return expand(w, value, [], result) if result.rank else collapse(w, value, [], result)
    if groups := _matching_groups(source.shape, result.shape):
        merged = TensorType([sizes.product(source.shape[axis] for axis in run) for run in groups[0]], source.dtype)
        return expand(w, collapse(w, value, groups[0], merged), groups[1], result)
    shape_type = f"tensor<{result.rank}xindex>"
    shape = w.assign(shape_type, f"tensor.from_elements {listed(map(w.size, result.shape))} : {shape_type}")
    return w.assign(
        type_of(result), f"tensor.reshape {value}({shape}) : ({value.type}, {shape_type}) -> {type_of(result)}"
    )


def collapse(w: FunctionWriter, x: SSA, groups: Groups, result: TensorType) -> SSA:
    type = type_of(result)
    return x if x.type == type else w.assign(type, f"tensor.collapse_shape {x} {groups} : {x.type} into {type}")


def expand(w: FunctionWriter, x: SSA, groups: Groups, result: TensorType) -> SSA:
    type = type_of(result)
    if x.type == type:
        return x
    return w.assign(
        type, f"tensor.expand_shape {x} {groups} output_shape {w.mixed(result.shape)} : {x.type} into {type}"
    )


@translates("transpose")
def _transpose(w: FunctionWriter, node: Node, x: Tensor) -> SSA:
    source, output = w.store(x), w.empty(node.result.type)
    operands = f"ins({source} : {source.type}) outs({output} : {output.type})"
    return w.assign(output.type, f"linalg.transpose {operands} permutation = {list(node['permutation'])}")


def _box(w: FunctionWriter, starts: Sequence[Size | SSA], shape: Shape, steps: Sequence[int] | None = None) -> str:
    return f"{w.mixed(starts)} {w.mixed(shape)} {w.mixed(steps or [1] * len(shape))}"


def _extract(w: FunctionWriter, x: Tensor, box: str, result: TensorType) -> SSA:
    source, type = w.store(x), type_of(result)
    return w.assign(type, f"tensor.extract_slice {source}{box} : {source.type} to {type}")


def _insert(w: FunctionWriter, part: Tensor, whole: SSA, box: str) -> SSA:
    source = w.store(part)
    return w.assign(whole.type, f"tensor.insert_slice {source} into {whole}{box} : {source.type} into {whole.type}")


def _clamped_box(w: FunctionWriter, starts: Sequence[Tensor], outer: Shape, inner: Shape) -> str:
    axes = zip(starts, outer, inner, strict=True)
    return _box(w, [0 if n == size else w.clamped_index(w.scalar(at), w.size(size - n)) for at, size, n in axes], inner)


@translates("slice")
def _slice(w: FunctionWriter, node: Node, x: Tensor) -> SSA:
    result = node.result.type
    return _extract(w, x, _box(w, sizes.normalize_shape(node["starts"]), result.shape, node["steps"]), result)


@translates("dynamic_slice")
def _dynamic_slice(w: FunctionWriter, node: Node, x: Tensor, *starts: Tensor) -> SSA:
    return _extract(w, x, _clamped_box(w, starts, x.type.shape, node.result.shape), node.result.type)


@translates("dynamic_update")
def _dynamic_update(w: FunctionWriter, node: Node, x: Tensor, update: Tensor, *starts: Tensor) -> SSA:
    return _insert(w, update, w.store(x), _clamped_box(w, starts, x.type.shape, update.type.shape))


@translates("concatenate")
def _concatenate(w: FunctionWriter, node: Node, *parts: Tensor) -> SSA:
    values, type = [w.store(part) for part in parts], type_of(node.result.type)
    return w.assign(type, f"tensor.concat dim({node['axis']}) {listed(values)} : ({types_of(values)}) -> {type}")


@translates("pad")
def _pad(w: FunctionWriter, node: Node, x: Tensor, fill: Tensor) -> SSA:
    result = node.result.type
    if any(node["interior"]) or 0 in x.type.shape or not fill.splat:
        canvas = w.store(Tensor(result, splat=fill.splat, element=lambda body, _: body.read(fill, ())))
        box = _box(w, node["low"], x.type.shape, [gap + 1 for gap in node["interior"]])
        return canvas if 0 in x.type.shape else _insert(w, x, canvas, box)
    source, scalar, padded = w.store(x), w.scalar(fill), w.fresh(type_of(result))
    w.line(f"{padded} = tensor.pad {source} low{w.mixed(node['low'])} high{w.mixed(node['high'])} {{")
    w.line(f"^bb0({declared(w.fresh('index') for _ in result.shape)}):")
    with w.indented():
        w.statement(f"tensor.yield {scalar} : {scalar.type}")
    w.statement(f"}} : {source.type} to {padded.type}")
    return padded
