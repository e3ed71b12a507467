"""Small blocks of the kinds that other PyTorch-to-NPU tool chains split, refuse or get wrong."""

import torch
from torch import nn
from torch.nn import functional as F


def stem():
    return nn.Sequential(
        nn.Conv2d(3, 8, 5, 2, 2), nn.ReLU6(), nn.Conv2d(8, 8, 3, 2, 1, groups=8), nn.Conv2d(8, 4, 1)
    )


def wide_dense():
    return nn.Sequential(nn.Linear(1000, 40), nn.Tanh())


def flattened():
    return nn.Sequential(nn.Conv2d(2, 40, 1), nn.ReLU(), nn.Flatten(), nn.Linear(40 * 32 * 36, 6))


def in_place():
    return nn.Sequential(
        nn.Conv2d(4, 6, 1), nn.Hardtanh(inplace=True), nn.Conv2d(6, 4, 3), nn.SiLU(inplace=True)
    )


def classifier():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.MaxPool2d(3), nn.Flatten(), nn.Linear(36, 7), nn.LogSoftmax(1)
    )


def uneven_channels():
    """The last layer undoes the spread of the first, so every channel matters."""
    first, last, spread = nn.Conv2d(4, 8, 3), nn.Conv2d(8, 4, 1), torch.logspace(-1.5, 1.5, 8)
    first.weight.mul_(spread[:, None, None, None])
    first.bias.mul_(spread)
    last.weight.div_(spread[:, None, None])
    return nn.Sequential(first, nn.ReLU(), last)


class WindowAttention(nn.Module):
    """Attention within each 2 × 3 window of a feature map."""

    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Conv2d(4, 8, 1), nn.Conv2d(8, 4, 3, padding=1)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=True)

    def forward(self, x):
        tokens = self.before(x).view(8, 2, 2, 2, 3).permute(1, 3, 2, 4, 0).reshape(4, 6, 8)
        windows = self.layer(tokens).view(2, 2, 2, 3, 8)
        return self.after(windows.permute(4, 0, 2, 1, 3).reshape(1, 8, 4, 6))


class ReshapedGain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(5) + 0.5)

    def forward(self, x):
        return self.gain.view(5, 1) * x + self.gain[None, :, None]


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.lateral, self.smooth = nn.Conv2d(6, 4, 1), nn.Conv2d(8, 4, 3, padding=1)
        self.enlarge = nn.Upsample(scale_factor=2)

    def forward(self, top, skip):
        return self.smooth(torch.cat([skip, self.enlarge(F.leaky_relu(self.lateral(top)))], 1))


class JoinedConstants(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("small", torch.rand(3, 4) / 4)
        self.large = nn.Parameter(torch.rand(3, 3) + 2)

    def forward(self, x):
        return x - torch.cat([self.small, self.large], -1)


class NormalisedStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.norm = nn.LSTMCell(10, 12), nn.LayerNorm(12)

    def forward(self, x, hidden, memory):
        hidden, memory = self.cell(x, (hidden, memory))
        return self.norm(hidden), memory


class Interleaved(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 6, 4, 2)

    def forward(self, frame):
        return self.conv(frame.movedim(-1, 1)).relu().movedim(1, -1)
