"""Records a recurrent layer without running it.

Export keeps such a layer as one node, but finds its results' shapes by running every time step, which is slow and
fixes the sequence's length. A program that takes gradients is traced again without this.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental import proxy_tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

_LAYERS = {
    getattr(torch, name): getattr(torch.ops.aten, name).input for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
}


def _record(layer: Any, args: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    x, initial, *_, bidirectional, batch_first = args
    tracer, state = proxy_tensor.get_proxy_mode().tracer, pytree.tree_leaves(initial)
    with proxy_tensor.disable_proxy_modes_tracing():
        length, batch = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
        shapes = [(length, batch, state[0].shape[2] * (1 + bidirectional)), *(part.shape for part in state)]
        output, *final = (x.new_empty(shape) for shape in shapes)
        results = (output.transpose(0, 1) if batch_first else output, *final)
    operands = pytree.tree_map_only(torch.Tensor, tracer.unwrap_proxy, tuple(args))
    proxy = tracer.create_proxy("call_function", layer, operands, {})
    proxy_tensor.track_tensor_tree(results, proxy, constant=None, tracer=tracer)
    return results


def _is_plain(args: Sequence[Any]) -> bool:
    """Whether the sequences are not packed, and the layer is neither random nor under autocast."""
    if len(args) != 9 or not isinstance(args[3], bool):
        return False
    dropout, train = args[5:7]
    return not (dropout and train) and not torch.is_autocast_enabled(args[0].device.type)


class WholeRecurrentLayers(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function in _LAYERS and _is_plain(args):
            return _record(_LAYERS[function], args)
        return function(*args, **(kwargs or {}))
