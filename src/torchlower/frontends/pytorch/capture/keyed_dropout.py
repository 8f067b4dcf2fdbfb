"""Dropout as a pure function of a small key, so that a checkpoint keeps the key in place of the mask."""

import torch
from torch import fx

from torchlower.frontends.pytorch.capture.graphs import aten
from torchlower.frontends.pytorch.capture.operators import named_arguments

KEY_SCALE = 2**24  # a key is two draws from [0, 1), each of which holds an integer below this

_LIBRARY = torch.library.Library("torchlower", "FRAGMENT")
_LIBRARY.define("keyed_dropout(Tensor x, float p, bool? train, Tensor key) -> (Tensor, Tensor)")


def _eager(x: torch.Tensor, p: float, train: bool | None, key: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    high, low = (key * KEY_SCALE).long().tolist()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(high * KEY_SCALE + low)
        return aten.native_dropout(x, p, train)


def _fake(x: torch.Tensor, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


_LIBRARY.impl("keyed_dropout", _eager, "CPU")
torch.library.register_fake("torchlower::keyed_dropout", _fake, lib=_LIBRARY)
KEYED_DROPOUT = torch.ops.torchlower.keyed_dropout.default


def key_before(dropout: fx.Node) -> fx.Node:
    example = dropout.meta["val"][0]
    options = {"dtype": torch.float32, "device": example.device}
    with dropout.graph.inserting_before(dropout):
        key = dropout.graph.call_function(aten.rand.default, ([2],), options)
    with example.fake_mode:
        key.meta = {**dropout.meta, "val": torch.empty(2, **options)}
    return key


def draw_from(dropout: fx.Node, key: fx.Node) -> None:
    """Replaces the node, since a graph indexes its nodes by their targets."""
    with dropout.graph.inserting_before(dropout):
        keyed = dropout.graph.call_function(KEYED_DROPOUT, (*named_arguments(dropout).values(), key))
    dropout.replace_all_uses_with(keyed, propagate_meta=True)
    dropout.graph.erase_node(dropout)
