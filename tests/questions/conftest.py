import pytest
import torch
from torch import nn

import tosaic


@pytest.fixture(scope="package")
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)).eval()


@pytest.fixture(scope="package")
def samples():
    return torch.rand(50, 3, 8, 8, generator=torch.Generator().manual_seed(0)) * 8 - 4


@pytest.fixture(scope="package")
def coarse(model, samples):
    """Its 4-bit weights change some samples' classes."""
    return tosaic.compile(model, (samples[:1],), calibration=[samples], overrides={"*": "int4"})
