"""Names a module's weights and state in its text as the safetensors file that `save` writes does."""

from dataclasses import replace

from torchlower.errors import LoweringError
from torchlower.serialization.record import ModuleRecord
from torchlower.serialization.saving import storage_keys
from torchlower.targets.target import get_target
from torchlower.targets.weight_names import with_argument_names, with_named_parameters


def with_weight_names(record: ModuleRecord) -> ModuleRecord:
    if not get_target(record.options.target).names_weights:
        return record
    parameters = {function: parameters_of(record, function) for function in record.signatures}
    arguments = {function: _resident_keys(record, function)[len(own) :] for function, own in parameters.items()}
    return replace(record, text=with_argument_names(with_named_parameters(record.text, parameters), arguments))


def parameters_of(record: ModuleRecord, function: str) -> list[str]:
    """The weights that the text reads by name. They come first among the signature's arguments."""
    if not record.options.named_parameters:
        return []
    weights = [slot for slot in record.signatures[function].arguments if slot.kind == "weight"]
    for slot, type in zip(weights, record.entries[function].arguments, strict=False):
        if (type.shape, type.dtype.carrier) != (slot.type.shape, slot.type.dtype.carrier):
            reason = f"'{slot.name}' is {slot.type} in its file and {type} in the text, so it cannot be a parameter"
            raise LoweringError(reason, "target")
    return _resident_keys(record, function)[: len(weights)]


def _resident_keys(record: ModuleRecord, function: str) -> list[str]:
    signature, keys = record.signatures[function], storage_keys(record.tensors)[function]
    return [keys[slot.name] for slot in signature.arguments[: signature.resident]]
