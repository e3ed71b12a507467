"""What each release saved opens in every later one. Never regenerate a folder in `released/`."""

from pathlib import Path

import pytest
import torch
from torch import nn

import tosaic
from tests.support import sqnr_db
from tests.support.recording_npu import check_on_the_reference_and_the_npu

RELEASED = Path(__file__).parents[1] / "released"


class Watcher(nn.Module):
    """The model in every folder: a camera's frame, state, and a nested result."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3, padding=1), nn.Linear(8, 3)
        self.register_buffer("before", torch.zeros(1, 4))
        for weight in self.parameters():  # Without chance, which may change with PyTorch.
            weight.data = torch.arange(weight.numel()).square().sin().view_as(weight) / 3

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


@pytest.mark.parametrize("folder", sorted(RELEASED.iterdir()), ids=lambda folder: folder.name)
def test_a_released_folder_opens_whole(folder, tmp_path):
    program = tosaic.load(folder)
    assert_follows_pytorch(program)
    check_on_the_reference_and_the_npu(program, [frames()[0]], steps=2)
    assert {"conv", "head"} <= {layer.module for layer in program.report.layers}
    assert program.export(tmp_path / "watcher.c")
    assert_follows_pytorch(compile_watcher(recipe=folder))
