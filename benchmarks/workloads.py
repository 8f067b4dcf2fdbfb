"""The models and input sizes that are timed."""

import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.unet import UNet
from examples.mobilenet import mobilenet_v2
from examples.models import MODELS
from examples.resnet import resnet50

SIZES = {
    "resnet18": [(1,), (8,)],
    "resnet50": [(1,), (4,)],
    "mobilenet": [(1,), (8,)],
    "vit": [(1,), (4,)],
    "minilm": [(1, 64), (8, 64)],
    "distilgpt2": [(1, 64), (4, 64)],
    "llama": [(1, 64), (8, 64)],
    "bert": [(1, 384)],
    "convnext": [(1,), (4,)],
    "swin": [(1,)],
    "unet": [(1,)],
    "lstm": [(1, 100), (16, 100)],
    "whisper": [(1,)],
}
CLASSIC = list(SIZES)[:7]  # those that are also trained, and lowered by torch-mlir


def _vit():
    """ViT-S/16 with random weights: 22 million parameters."""
    from transformers import ViTConfig, ViTForImageClassification

    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = ViTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536, num_labels=1000)
        return ViTForImageClassification(config)


def _from_transformers(family, **settings):
    import transformers

    return getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**settings))


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = torch.nn.LSTM(128, 256, 2, batch_first=True), torch.nn.Linear(256, 32)

    def forward(self, x):
        return self.head(self.layers(x)[0])


def _padded_at_the_end(batch, length):
    return torch.randint(1, 2000, (batch, length)), (torch.arange(length) < length - 5).long().repeat(batch, 1)


_IMAGE_MODELS = {
    "resnet50": resnet50,
    "mobilenet": mobilenet_v2,
    "vit": _vit,
    "convnext": lambda: _from_transformers("ConvNext", layer_scale_init_value=0.1),  # ConvNeXt-T
    "swin": lambda: _from_transformers("Swin"),  # Swin-T
}
_OTHER_MODELS = {  # each with a maker of inputs, and with random weights
    "bert": (lambda: _from_transformers("Bert"), _padded_at_the_end),
    "unet": (UNet, lambda batch: (torch.randn(batch, 4, 64, 64),)),
    "lstm": (Tagger, lambda *sizes: (torch.randn(*sizes, 128),)),
    "whisper": (lambda: _from_transformers("Whisper").encoder, lambda batch: (torch.randn(batch, 80, 3000),)),
}


class FirstOutput(torch.nn.Module):
    """A `transformers` model with plain tensors in and out, which is all that torch-mlir takes."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        model.config.use_cache = False

    def forward(self, x, attention_mask=None):
        return (self.model(x) if attention_mask is None else self.model(x, attention_mask=attention_mask))[0]


def load(name):
    """Dropout is off in training too, so that the sides' losses can be compared."""
    torch.manual_seed(0)
    model = _OTHER_MODELS[name][0]() if name in _OTHER_MODELS else (_IMAGE_MODELS.get(name) or MODELS[name].load)()
    for module in model.modules():
        module._non_persistent_buffers_set.clear()  # torch-mlir cannot import them
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return (FirstOutput(model) if hasattr(model, "config") else model).eval()


def inputs(name, sizes):
    torch.manual_seed(0)
    if name in _OTHER_MODELS:
        return _OTHER_MODELS[name][1](*sizes)
    return tuple(MODELS["resnet18" if name in _IMAGE_MODELS else name].inputs(*sizes).values())


def classification_loss(model, labels, *args):
    """Over classes for an image, and over the last axis for each token of a text."""
    return functional.cross_entropy(model(*args).flatten(0, -2), labels)


def training_batch(name, sizes):
    args = inputs(name, sizes)
    return torch.randint(256, (torch.Size(sizes).numel(),)), *args


def operations(function):
    """The floating-point operations in the matrix products and direct convolutions of one call."""
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        function()
    return counter.get_total_flops()


def label(name, sizes):
    return f"{name} {'x'.join(map(str, sizes))}"
