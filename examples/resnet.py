"""ResNet-18 and ResNet-50, with the parameter names of the published checkpoints."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn


class Block(nn.Module):
    """Two 3x3 convolutions, or with `bottleneck` a 3x3 between two 1x1, around a shortcut."""

    def __init__(self, inputs, width, stride, bottleneck):
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            layers = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        else:
            layers = [(inputs, width, 3, stride), (width, width, 3, 1)]
        self.depth = len(layers)
        for number, (before, after, size, step) in enumerate(layers, 1):
            self.add_module(f"conv{number}", nn.Conv2d(before, after, size, step, size // 2, bias=False))
            self.add_module(f"bn{number}", nn.BatchNorm2d(after))
        self.downsample = nn.Identity()
        if stride != 1 or inputs != self.outputs:
            projection = nn.Conv2d(inputs, self.outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(self.outputs))

    def forward(self, x):
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y))
            if number == self.depth:
                y += self.downsample(x)
            y = y.relu_()
        return y


class ResNet(nn.Module):
    def __init__(self, depths=(2, 2, 2, 2), bottleneck=False, classes=1000):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        channels = 64
        for stage, depth in enumerate(depths):
            blocks = []
            for position in range(depth):
                blocks.append(Block(channels, 64 << stage, 2 if stage and not position else 1, bottleneck))
                channels = blocks[-1].outputs
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(channels, classes)

    def forward(self, x):
        x = self.maxpool(self.bn1(self.conv1(x)).relu_())
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(torch.flatten(self.avgpool(x), 1))


def _pretrained(model, name):
    model.load_state_dict(load_file(hf_hub_download(name, "model.safetensors")))
    return model.eval()


def resnet18():
    return _pretrained(ResNet(), "timm/resnet18.a1_in1k")


def resnet50():
    return _pretrained(ResNet((3, 4, 6, 3), bottleneck=True), "timm/resnet50.a1_in1k")
