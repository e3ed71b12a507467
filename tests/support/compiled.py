"""Small models for cameras and streams, and their programs as `tosaic.compile` gives them."""

from functools import cache

import torch
from torch import nn
from torch.nn import functional as F

import tosaic

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def seeded(kind, *arguments):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return kind(*arguments).eval()


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def pictures(count, channels=3, size=16):
    """Levels from 0 to 255, as [count, channels, size, size]: blotches, with grain."""
    blotches = F.interpolate(randn(count, channels, 4, 4), size, mode="bilinear")
    return (120 + 80 * blotches + 10 * randn(*blotches.shape, seed=1)).clamp(0, 255).round()


def sqnr_db(want, got):
    return 10 * torch.log10(want.square().sum() / (want - got).square().sum()).item()


class Eye(nn.Module):
    def __init__(self, padding=1, channels=3):
        super().__init__()
        self.stem = nn.Conv2d(channels, 16, 3, stride=2, padding=padding)
        self.head = nn.Conv2d(16, 4, 1)

    def forward(self, image):
        return self.head(self.stem(image).relu())


class Convolutions(nn.Module):
    """Causal ones, each of which keeps its own history."""

    def __init__(self):
        super().__init__()
        self.near, self.far = nn.Conv1d(8, 16, 5), nn.Conv1d(16, 8, 3, dilation=4)
        self.register_buffer("frames", torch.zeros(1, 8, 4))
        self.register_buffer("features", torch.zeros(1, 16, 8))

    def forward(self, frame):
        window = torch.cat([self.frames, frame[..., None]], 2)
        self.frames.copy_(window[..., 1:])
        window = torch.cat([self.features, self.near(window).relu()], 2)
        self.features = window[..., 1:].detach()
        return self.far(window)[..., 0]

    def whole(self, frames):
        features = self.near(F.pad(frames.T, (4, 0))).relu()
        return self.far(F.pad(features, (8, 0))).T


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8)
        self.register_buffer("hidden", torch.full((1, 8), 0.25))
        self.register_buffer("cell", torch.full((1, 8), -0.5))

    def forward(self, frame):
        result, (hidden, cell) = self.lstm(frame, (self.hidden, self.cell))
        self.hidden.copy_(hidden)
        self.cell.copy_(cell)
        return result

    def whole(self, frames):
        return self.lstm(frames, (self.hidden, self.cell))[0]


class Attention(nn.Module):
    """Attends to the last `length` tokens, whose keys and values it writes round a ring."""

    def __init__(self, length=8):
        super().__init__()
        self.length, self.project = length, nn.Linear(8, 24)
        self.register_buffer("keys", torch.zeros(1, length, 8))
        self.register_buffer("values", torch.zeros(1, length, 8))
        self.register_buffer("count", torch.zeros(1, dtype=torch.long))

    def forward(self, frame):
        query, key, value = self.project(frame[None]).chunk(3, -1)
        self.keys.index_copy_(1, self.count % self.length, key)
        self.values.index_copy_(1, self.count % self.length, value)
        written = torch.arange(self.length)[None] <= self.count
        self.count.add_(1)
        return F.scaled_dot_product_attention(query, self.keys, self.values, written)[0]

    def whole(self, frames):
        age = torch.arange(len(frames))[:, None] - torch.arange(len(frames))
        seen = (age >= 0) & (age < self.length)
        return F.scaled_dot_product_attention(*self.project(frames).chunk(3, -1), seen)


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(1, 8))

    def forward(self, frame):
        return self.mean.mul_(0.99).add_(frame, alpha=0.01) * 2

    def whole(self, frames):
        age = torch.arange(len(frames))[:, None] - torch.arange(len(frames))
        return torch.where(age >= 0, 0.02 * 0.99**age, 0) @ frames


class Ear(nn.Sequential):
    """Every kind of state at once: 8-bit, 16-bit and a counter."""

    def __init__(self):
        super().__init__(Convolutions(), Recurrent(), Attention(4))


@cache
def camera(target="ethos-u55-128", precision=None):
    """Takes a uint8 BGR frame, and on an integer target gives uint8."""
    ports = {"image": tosaic.Camera("uint8", "BGR", **IMAGENET)}
    ports |= {} if precision == "float32" else {"output": tosaic.PortType("uint8")}
    frames = pictures(16).permute(0, 2, 3, 1).to(torch.uint8)
    options = {"calibration": [frames], "layout": "channels_last", "precision": precision}
    example = (torch.zeros(1, 3, 16, 16),)
    return tosaic.compile(seeded(Eye), example, target=target, ports=ports, **options)


@cache
def _streaming(kind, target, precision):
    frames = list(randn(32, 1, 8))
    options = {"target": target, "calibration": frames, "precision": precision}
    return tosaic.compile(seeded(kind), (frames[0],), **options)


def ear(target="ethos-u85-256", precision=None, kind=Ear):
    (program := _streaming(kind, target, precision)).reset()
    return program


class Notebook(nn.Module):
    """Three entry points around state that starts as zeros, as one other value, and as a ramp."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(64, 64)
        self.register_buffer("last", torch.zeros(1, 64))
        self.register_buffer("total", torch.full((1, 64), 0.3))
        self.register_buffer("ramp", torch.linspace(-1, 1, 64)[None])

    def note(self, x):
        self.last.copy_(self.mix(x))

    def step(self, x):
        self.total.copy_(self.mix(self.total) / 2 + self.last)
        self.ramp.copy_(self.ramp.flip(1))
        return self.mix(x) + self.total + self.ramp

    def peek(self, x):
        return self.last * x


@cache
def _notebook(target):
    x = randn(1, 64)
    methods = dict.fromkeys(("note", "step", "peek"), (x,))
    calls = [(name, (x,)) for x in randn(12, 1, 64) for name in methods]
    return tosaic.compile(seeded(Notebook), methods=methods, target=target, calibration=calls)


def notebook(target="ethos-u55-128"):
    (program := _notebook(target)).reset()
    return program


@cache
def long_recurrence(steps=67, last=False):
    """Long enough to be a loop. With all its outputs, it runs both ways and has odd steps."""

    class Recurrence(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(3, 8, bidirectional=not last)

        def forward(self, x):
            return self.lstm(x)[0][-1] if last else self.lstm(x)[0]

    torch.manual_seed(0)
    samples = list(torch.randn(8, steps, 1, 3))
    return tosaic.compile(Recurrence().eval(), (samples[0],), calibration=samples)
