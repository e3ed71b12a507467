"""The benchmark's models and their data. Each takes one tensor and returns one."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from math import ceil

import skimage.data
import timm
import torch
import torchvision
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from torchvision.transforms import v2

CALIBRATION_SAMPLES = 16
UNSEEN_SAMPLES = 64
TEST_VALUES = 2048
"""Accuracy is measured on so many output values, or else on all the unseen samples."""


@dataclass(frozen=True)
class Case:
    model: nn.Module
    calibration: list[Tensor]
    unseen: list[Tensor]

    def test_samples(self) -> list[Tensor]:
        """The reference model is slow, so a model with many outputs is tested on few samples."""
        return self.unseen[: max(2, ceil(TEST_VALUES / self.model(self.unseen[0]).numel()))]

    def macs(self) -> int:
        """Multiply-accumulates in the float model's convolutions and matrix products."""
        # The counter cannot see inside the fused CPU kernels for LSTMs and attention.
        with (
            torch.backends.mkldnn.flags(enabled=False),
            sdpa_kernel(SDPBackend.MATH),
            FlopCounterMode(display=False) as counter,
        ):
            self.model(self.unseen[0])
        return int(counter.get_total_flops()) // 2

    def weight_bytes(self) -> int:
        """The size of the weights at 8 bits, uncompressed, without biases and norms."""
        return sum(weight.numel() for weight in self.model.parameters() if weight.dim() > 1)


def noise(*shape: int) -> list[Tensor]:
    return list(torch.randn(CALIBRATION_SAMPLES + UNSEEN_SAMPLES, 1, *shape))


def photographs(side: int, count: int = CALIBRATION_SAMPLES + UNSEEN_SAMPLES) -> list[Tensor]:
    """Random crops of the photographs that scikit-image ships, normalised as for ImageNet."""
    sources = [skimage.data.astronaut(), skimage.data.cat(), skimage.data.coffee()]
    crop = v2.Compose(
        [
            v2.ToImage(),
            v2.RandomResizedCrop(side, scale=(0.3, 1.0)),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
            v2.ToPureTensor(),
        ]
    )
    return [crop(sources[i % len(sources)])[None].contiguous() for i in range(count)]


def as_is(model: nn.Module, samples: list[Tensor]) -> Case:
    model.eval().requires_grad_(False)
    return Case(model, samples[:CALIBRATION_SAMPLES], samples[CALIBRATION_SAMPLES:])


def settled(model: nn.Module, samples: list[Tensor]) -> Case:
    """Give a random model's batch norms the data's statistics, or its signal dies out."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            # With half of its units off, a deep random network amplifies any noise.
            nn.init.constant_(layer.bias, 1.0)
    torch.optim.swa_utils.update_bn([torch.cat(samples[:CALIBRATION_SAMPLES])], model)
    return as_is(model, samples)


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def keyword_cnn() -> nn.Module:
    """Depthwise-separable convolutions over a spectrogram."""
    layers: list[nn.Module] = [nn.Conv2d(1, 24, 5, 2, 2), nn.BatchNorm2d(24), nn.ReLU()]
    for narrow, wide, stride in [(24, 32, 1), (32, 48, 2), (48, 48, 1), (48, 96, 2)]:
        layers += [nn.Conv2d(narrow, narrow, 3, stride, 1, groups=narrow), nn.ReLU()]
        layers += [nn.Conv2d(narrow, wide, 1), nn.BatchNorm2d(wide), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 35))


def denoiser() -> nn.Module:
    """An image in and an image out, through strided and transposed convolutions."""
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
        *(nn.Conv2d(32, 32, 3, 1, 1), nn.ReLU(), nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.ReLU()),
        *(nn.ConvTranspose2d(16, 3, 4, 2, 1), nn.Sigmoid()),
    )


def ecg_cnn() -> nn.Module:
    """Strided and dilated 1-D convolutions over one lead."""
    layers: list[nn.Module] = []
    for depth, (narrow, wide) in enumerate(pairwise([1, 16, 32, 48, 64])):
        layers += [nn.Conv1d(narrow, wide, 5, stride=2, padding=2), nn.BatchNorm1d(wide), nn.ReLU()]
        layers += [nn.Conv1d(wide, wide, 3, padding=2**depth, dilation=2**depth), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 64, 5))


class ActivityLstm(nn.Module):
    """Classifies a window of nine-axis motion readings from its last state."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(9, 48, batch_first=True)
        self.classify = nn.Linear(48, 6)

    def forward(self, readings: Tensor) -> Tensor:
        states, _ = self.lstm(readings)
        scores: Tensor = self.classify(states[:, -1])
        return scores


def from_torchvision(name: str) -> Case:
    return settled(torchvision.models.get_model(name), photographs(224))


def trained(name: str) -> Case:
    return as_is(timm.create_model(name, pretrained=True), photographs(224))


def small_vit() -> Case:
    return as_is(timm.create_model("vit_tiny_patch16_224", img_size=96, depth=3), photographs(96))


MODELS: dict[str, Callable[[], Case]] = {
    "lenet": lambda: as_is(lenet(), noise(1, 28, 28)),
    "keyword_cnn": lambda: settled(keyword_cnn(), noise(1, 64, 40)),
    "denoiser": lambda: as_is(denoiser(), photographs(96)),
    "squeezenet1_1": lambda: from_torchvision("squeezenet1_1"),
    "mobilenet_v2": lambda: trained("mobilenetv2_100.ra_in1k"),
    "efficientnet_b0": lambda: trained("efficientnet_b0.ra_in1k"),
    "resnet18": lambda: trained("resnet18.a1_in1k"),
    "ecg_cnn": lambda: settled(ecg_cnn(), noise(1, 1024)),
    "activity_lstm": lambda: as_is(ActivityLstm(), noise(12, 9)),
    "small_vit": small_vit,
}


def load(name: str) -> Case:
    """The same weights and samples in every environment."""
    torch.manual_seed(0)
    return MODELS[name]()
