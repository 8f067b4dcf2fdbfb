"""Tells whether a tensor's values have changed, usually without reading them.

A tensor's version counter misses a write through `.data`, which is how peft merges an adapter. So the memory is marked
copy-on-write, with no second owner. PyTorch takes that mark off, and copies nothing, whenever it hands out an address
that could be written to. Only then are the values read again.
"""

import hashlib
from collections.abc import Hashable

import torch
from torch.utils.weak import WeakIdKeyDictionary

_DIGESTS = WeakIdKeyDictionary()  # by storage; one table for all, since each storage has only one mark
_OWN_USES = 2  # of a storage: by its tensor, and by its Python object


def can_be_marked(tensor: torch.Tensor) -> bool:
    """Not if NumPy, another process or a view that DLPack may have exported can already write to its memory."""
    storage = tensor.untyped_storage()
    is_alone = torch._C._storage_Use_Count(storage._cdata) <= _OWN_USES and tensor._use_count() == 1
    return is_alone and tensor.is_cpu and storage.resizable() and not storage.is_shared()


def is_marked(tensor: torch.Tensor) -> bool:
    """Whether its fingerprint is known without reading it."""
    return torch._C._is_cow_tensor(tensor) and tensor.untyped_storage() in _DIGESTS


def fingerprint(tensor: torch.Tensor) -> Hashable:
    storage = tensor.untyped_storage()
    if is_marked(tensor):
        digest = _DIGESTS[storage]
    else:
        digest = hashlib.sha256(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).clone().numpy()).digest()
        _DIGESTS.pop(storage, None)
        if can_be_marked(tensor):
            torch._lazy_clone(tensor.detach())
            _DIGESTS[storage] = digest
    return digest, tensor.storage_offset(), tensor.stride()
