"""Five models that span the range from all communication to all arithmetic."""

import torch
from torch import nn


def small():
    """One hidden layer: the fixed cost of a step."""
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)), torch.randn(32, 64)


def deep():
    """1,000 tiny tensors: the cost of each parameter."""
    model = nn.Sequential()
    for _ in range(250):
        model.extend([nn.Linear(32, 32), nn.LayerNorm(32)])
    return model, torch.randn(8, 32)


def wide():
    """25M parameters and a small batch: the cost of each byte."""
    model = nn.Sequential()
    for _ in range(6):
        model.extend([nn.Linear(2048, 2048), nn.ReLU()])
    return model, torch.randn(32, 2048)


class Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(channels)

    def forward(self, x):
        inner = self.norm1(self.conv1(x)).relu()
        return (x + self.norm2(self.conv2(inner))).relu()


def resnet():
    """Eight residual blocks, with batch-norm buffers."""
    model = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1))
    for channels in (64, 128, 256, 512):
        if channels > 64:
            model.append(nn.Conv2d(channels // 2, channels, 1, stride=2))
        model.extend([Block(channels), Block(channels)])
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)])
    return model, torch.randn(4, 3, 32, 32)


def transformer():
    """Six encoder layers between an embedding and its output layer."""
    vocabulary, width = 8192, 384
    model = nn.Sequential(nn.Embedding(vocabulary, width))
    for _ in range(6):
        model.append(nn.TransformerEncoderLayer(width, 6, 4 * width, 0.0, batch_first=True))
    return model.append(nn.Linear(width, vocabulary)), torch.randint(vocabulary, (2, 64))


MODELS = {make.__name__: make for make in (small, deep, wide, resnet, transformer)}


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()

        def conv(before, after, size, stride=1):
            return [
                nn.Conv2d(before, after, size, stride, size // 2, bias=False),
                nn.BatchNorm2d(after),
            ]

        self.body = nn.Sequential(
            *conv(inputs, width, 1),
            nn.ReLU(),
            *conv(width, width, 3, stride),
            nn.ReLU(),
            *conv(width, 4 * width, 1),
        )
        self.shortcut = nn.Sequential(*conv(inputs, 4 * width, 1, stride) * (inputs != 4 * width))

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


def resnet50():
    model = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU())
    model.append(nn.MaxPool2d(3, 2, 1))
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            model.append(Bottleneck(channels, width, 2 if block == 0 and width > 64 else 1))
            channels = 4 * width
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)])
    return model, torch.randn(32, 3, 224, 224)


def gpt2_sized():
    """Twelve layers of width 768, with the output layer tied to the embedding."""
    vocabulary, width = 50257, 768
    model = nn.Sequential(nn.Embedding(vocabulary, width))
    for _ in range(12):
        model.append(nn.TransformerEncoderLayer(width, 12, 4 * width, 0.0, batch_first=True))
    model.append(nn.Linear(width, vocabulary, bias=False))
    model[-1].weight = model[0].weight
    return model, torch.randint(vocabulary, (4, 512))


# For a GPU.
LARGE_MODELS = {make.__name__: make for make in (resnet50, gpt2_sized, deep)}
