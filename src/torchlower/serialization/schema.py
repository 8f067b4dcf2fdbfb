"""Signatures, types and symbolic sizes as JSON."""

from collections.abc import Sequence
from typing import Any, get_args

from torchlower.ir import DType, Size, TensorType, sizes
from torchlower.ir.requirements import Relation, Requirement
from torchlower.ir.sizes import SizeSymbol
from torchlower.serialization.nesting import decode_tree, encode_tree
from torchlower.signature import Signature, Slot

_KINDS = ("weight", "state", "input", "key", "output")


def _encode_size(size: Size) -> Any:
    def leaf(size: Any) -> Any:
        return size if isinstance(size, int) else {"symbol": size.name, "min": size.lower, "max": size.upper}

    return sizes.compute(size, leaf, lambda name, a, b: [name, a, b])


def _decode_size(data: Any) -> Size:
    match data:
        case int():
            return data
        case {"symbol": str(name), "min": int(lower), "max": int(upper)}:
            return SizeSymbol(name, lower, upper)
        case [str(name), a, b]:
            return sizes.normalize(sizes.OPERATIONS[name](_decode_size(a), _decode_size(b)))
    raise ValueError(f"{data!r} is not a size")


def encode_type(type: TensorType) -> dict[str, Any]:
    return {"dtype": type.dtype.value, "shape": list(map(_encode_size, type.shape))}


def decode_type(data: Any) -> TensorType:
    return TensorType(map(_decode_size, data["shape"]), DType(data["dtype"]))


def _one_of(value: Any, allowed: Sequence[str]) -> Any:
    if value not in allowed:
        raise ValueError(f"{value!r} is not one of {', '.join(allowed)}")
    return value


def _encode_slot(slot: Slot) -> dict[str, Any]:
    data = {"kind": slot.kind, "name": slot.name, **encode_type(slot.type)}
    if slot.is_number:
        data["number"] = True
    if slot.size is not None:
        data["size"] = _encode_size(slot.size)
    if slot.checkpoint_names:
        data["checkpoint_names"] = slot.checkpoint_names
    if slot.layout:
        data["layout"] = list(map(_encode_size, slot.layout))
    if slot.split:
        data["split"] = slot.split
    return data


def _decode_slot(data: Any) -> Slot:
    return Slot(
        _one_of(data["kind"], _KINDS),
        str(data["name"]),
        decode_type(data),
        data.get("number", False),
        _decode_size(data["size"]) if "size" in data else None,
        checkpoint_names=tuple(data.get("checkpoint_names", ())),
        layout=tuple(map(_decode_size, data.get("layout", ()))),
        split=tuple(tuple(map(str, axes)) for axes in data.get("split", ())),
    )


def encode_signature(signature: Signature) -> dict[str, Any]:
    return {
        "arguments": list(map(_encode_slot, signature.arguments)),
        "results": list(map(_encode_slot, signature.results)),
        "inputs": [[name, encode_tree(tree)] for name, tree in signature.inputs.items()],
        "positional": signature.positional,
        "outputs": encode_tree(signature.outputs),
        "requirements": [
            [_encode_size(each.left), each.relation, _encode_size(each.right), each.reason]
            for each in signature.requirements
        ],
        **({"mesh": signature.mesh} if signature.mesh else {}),
    }


def decode_signature(data: Any) -> Signature:
    return Signature(
        tuple(map(_decode_slot, data["arguments"])),
        tuple(map(_decode_slot, data["results"])),
        {name: decode_tree(tree) for name, tree in data["inputs"]},
        tuple(data["positional"]),
        decode_tree(data["outputs"]),
        tuple(
            Requirement(_decode_size(left), _one_of(relation, get_args(Relation)), _decode_size(right), reason)
            for left, relation, right, reason in data["requirements"]
        ),
        tuple((str(name), int(size)) for name, size in data.get("mesh", ())),
    )
