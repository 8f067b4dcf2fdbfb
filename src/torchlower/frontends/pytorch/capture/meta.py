"""Models on the `meta` device, which have shapes and no values."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree

from torchlower.tensors import home_device, lacks_values


def inputs_on_cpu(inputs: Any) -> Any:
    def real(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(tensor, device="cpu") if tensor.is_meta else tensor

    return pytree.tree_map_only(torch.Tensor, real, inputs)


@contextmanager
def weights_as_if_on_cpu(model: nn.Module) -> Iterator[dict[int, torch.Tensor]]:
    """Lends the model fake CPU tensors for its meta ones, and gives what each stands for, by its `id`.

    Traced on `meta`, a model would choose other kernels than it does with real weights, and every literal that it
    puts on its own device would lose its value.
    """
    places = [
        (table, name, tensor)
        for module in model.modules()
        for table in (module._parameters, module._buffers, vars(module))
        for name, tensor in table.items()
        if isinstance(tensor, torch.Tensor) and lacks_values(tensor)
    ]
    if not places:
        yield {}
        return
    fakes = {}
    with FakeTensorMode():
        for _, _, tensor in places:
            fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=home_device(tensor))
            fakes[id(tensor)] = nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
    fakes |= derived_buffers(model)
    try:
        for table, name, tensor in places:
            table[name] = fakes[id(tensor)]
        yield {id(fakes[id(t)]): t for _, _, t in places if type(fakes[id(t)]) is not torch.Tensor}
    finally:
        for table, name, tensor in places:
            table[name] = tensor


def derived_buffers(module: nn.Module, initialize: Any = None) -> dict[int, torch.Tensor]:
    """Values for the buffers that no checkpoint holds, such as rotary frequencies, by the `id` of each buffer.

    They come from the methods that loaders call for the same purpose: `reset_parameters`, or the `_init_weights`
    of the nearest Transformers model. A value counts only if it comes out the same from two different starts.
    """
    initialize = getattr(module, "_init_weights", initialize)
    found = {key: v for child in module.children() for key, v in derived_buffers(child, initialize).items()}
    buffers = module._buffers
    names = [name for name in module._non_persistent_buffers_set if getattr(buffers.get(name), "is_meta", False)]
    for method in (getattr(type(module), "reset_parameters", None), initialize) if names else ():
        with torch.random.fork_rng(devices=[]):
            first, second = (_initialized(module, names, method, fill) if method else {} for fill in (0, 1))
        for name, value in first.items():
            if name in second and not value.is_meta and torch.equal(value, second[name]):
                found.setdefault(id(buffers[name]), value.to(buffers[name].dtype))
    return found


def _initialized(module: nn.Module, names: list[str], method: Any, fill: int) -> dict[str, torch.Tensor]:
    """What `method` leaves in the named buffers of a copy of the module, whose other tensors have no values."""
    blanks = {id(buffer): torch.empty_like(buffer, device="meta") for buffer in module.buffers()}
    blanks |= {id(p): nn.Parameter(torch.empty_like(p, device="meta"), False) for p in module.parameters()}
    try:
        twin = copy.deepcopy(module, blanks)
        twin._buffers.update({name: torch.full_like(module._buffers[name], fill, device="cpu") for name in names})
        with torch.no_grad(), torch.device("cpu"):
            method(twin)
        return {name: twin._buffers[name] for name in names if twin._buffers[name].shape == module._buffers[name].shape}
    except Exception:  # the buffers then stay without values, and loading asks for them by name
        return {}
