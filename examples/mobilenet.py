"""MobileNetV2 (Sandler and others, 2018), with random weights."""

import torch
from torch import nn

_STAGES = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]


def _layer(inputs, outputs, size=1, stride=1, groups=1, activated=True):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), *([nn.ReLU6(inplace=True)] if activated else [])]


class InvertedResidual(nn.Sequential):
    def __init__(self, inputs, outputs, stride, expansion):
        width = inputs * expansion
        widen = _layer(inputs, width) if expansion > 1 else []
        super().__init__(*widen, *_layer(width, width, 3, stride, width), *_layer(width, outputs, activated=False))
        self.has_shortcut = stride == 1 and inputs == outputs

    def forward(self, x):
        return x + super().forward(x) if self.has_shortcut else super().forward(x)


class MobileNetV2(nn.Module):
    def __init__(self, classes=1000):
        super().__init__()
        layers, channels = _layer(3, 32, 3, 2), 32
        for expansion, outputs, count, stride in _STAGES:
            for position in range(count):
                layers.append(InvertedResidual(channels, outputs, 1 if position else stride, expansion))
                channels = outputs
        self.features = nn.Sequential(*layers, *_layer(channels, 1280))
        self.classifier = nn.Linear(1280, classes)

    def forward(self, x):
        return self.classifier(self.features(x).mean((2, 3)))


def mobilenet_v2():
    """The batch norms take their statistics from one batch, or activations would fade to nothing with depth."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = MobileNetV2()
        norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
        for norm in norms:
            norm.momentum = 1.0
        model(torch.randn(2, 3, 224, 224))
        for norm in norms:
            norm.momentum = 0.1
    return model.eval()
