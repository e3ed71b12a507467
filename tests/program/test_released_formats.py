"""What each release saved opens in every later one. Never regenerate a folder in `released/`."""

import math
from pathlib import Path

import pytest
import torch
from torch import nn

import tosaic
from tests.support import sqnr_db
from tests.support.recording_npu import check_on_the_reference_and_the_npu

RELEASED = Path(__file__).parents[1] / "released"


def waves(*shape):
    """Without chance, which may change with PyTorch."""
    return torch.arange(math.prod(shape)).square().sin().view(shape)


def settle(model):
    for weight in model.parameters():
        weight.data = waves(*weight.shape) / 3
    model.eval().requires_grad_(False)


class Watcher(nn.Module):
    """A camera's frame, state, and a nested result."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3, padding=1), nn.Linear(8, 3)
        self.register_buffer("before", torch.zeros(1, 4))
        settle(self)

    def forward(self, image):
        now = self.conv(image).relu().mean((2, 3))
        scores = self.head(torch.cat([self.before, now], 1))
        self.before.copy_(now)
        return {"scores": scores}


def frames():
    steps = torch.arange(24 * 8 * 8 * 3).square().remainder(251)
    return steps.view(24, 1, 8, 8, 3).to(torch.uint8)


def image(frame):
    return (frame.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25


def compile_watcher(**options):
    ports = {"image": tosaic.Camera(mean=0.5, std=0.25)}
    return tosaic.compile(Watcher().eval(), (image(frames()[0]),), ports=ports, **options)


def assert_follows_pytorch(program):
    model = Watcher().eval()
    expected = [model(image(frame))["scores"].detach() for frame in frames()]
    assert (
        sqnr_db(torch.cat(expected), torch.cat([program.run(x)["scores"] for x in frames()])) > 35
    )


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_released_folder_opens_whole(name, tmp_path):
    program = tosaic.load(folder := RELEASED / name)
    assert_follows_pytorch(program)
    check_on_the_reference_and_the_npu(program, [frames()[0]], steps=2)
    assert {"conv", "head"} <= {layer.module for layer in program.report.layers}
    assert program.export(tmp_path / "watcher.c")
    assert_follows_pytorch(compile_watcher(recipe=folder))


class Picker(nn.Module):
    """The CPU selects, between two layers on the NPU."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 3)
        settle(self)

    def forward(self, x, keep):
        y = self.first(x)
        return self.last(y * y[keep].sum(0))


def picker_samples():
    return list(zip(waves(16, 4, 8), waves(16, 4) > 0, strict=True))


@pytest.mark.parametrize(("name", "file"), [("format-1", "picker.pte"), ("format-2", "picker.c")])
def test_a_released_folder_with_steps_on_the_cpu(name, file, tmp_path):
    if file.endswith(".pte"):
        pytest.importorskip("executorch")
    program = tosaic.load(RELEASED / f"{name}-divided")
    expected, actual = (
        torch.cat([run(*x) for x in picker_samples()]) for run in (Picker(), program.run)
    )
    assert sqnr_db(expected, actual) > 30
    assert program.report.host_ops
    assert program.export(tmp_path / file)


class Listener(nn.Module):
    """Two methods share state, and one has a loop."""

    def __init__(self):
        super().__init__()
        self.rnn, self.heard = nn.RNN(2, 4), nn.Buffer(torch.zeros(1, 4))
        settle(self)

    def listen(self, signal):
        self.heard.copy_(self.rnn(signal)[1])

    def compare(self, other):
        return self.heard - other


def listener_calls():
    pairs = zip(waves(16, 80, 2), waves(16, 1, 4) / 4, strict=True)
    return [call for x, y in pairs for call in (("listen", (x,)), ("compare", (y,)))]


def test_a_released_folder_with_methods_and_a_loop(tmp_path):
    program, model = tosaic.load(RELEASED / "format-2-methods"), Listener()
    expected = [getattr(model, name)(*x) for name, x in listener_calls()][1::2]
    actual = [program.methods[name].run(*x) for name, x in listener_calls()][1::2]
    assert sqnr_db(torch.cat(expected), torch.cat(actual)) > 30
    assert program.export(tmp_path / "listener.c")
