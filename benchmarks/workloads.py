"""The models and input sizes that are timed."""

import torch

from examples.models import MODELS

SIZES = {
    "resnet18": [(1,), (8,)],
    "minilm": [(1, 64), (8, 64)],
    "distilgpt2": [(1, 64), (4, 64)],
    "llama": [(1, 64), (8, 64)],
}


class FirstOutput(torch.nn.Module):
    """A `transformers` model with plain tensors in and out, which is all that torch-mlir takes."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        model.config.use_cache = False

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def load(name):
    model = MODELS[name].load()
    for module in model.modules():
        module._non_persistent_buffers_set.clear()  # torch-mlir cannot import them
    return FirstOutput(model).eval() if hasattr(model, "config") else model


def inputs(name, sizes):
    torch.manual_seed(0)
    return tuple(MODELS[name].inputs(*sizes).values())


def label(name, sizes):
    return f"{name} {'x'.join(map(str, sizes))}"
