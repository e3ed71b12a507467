"""`dump=` writes the graph after each stage."""

import pytest
import torch
from torch import nn

import tosaic

MODEL = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Hardswish()).eval()
SAMPLES = list(torch.randn(16, 1, 3, 8, 8, generator=torch.Generator().manual_seed(0)))


def dumped(folder):
    return [path.read_text() for path in sorted(folder.iterdir())]


def test_the_stages_lead_from_floats_to_tosa(tmp_path):
    tosaic.compile(MODEL, (SAMPLES[0],), calibration=SAMPLES, dump=tmp_path)
    first, *_, last = dumped(tmp_path)
    assert ("float32" in first, "int8" in first) == (True, False)
    assert ("float32" in last, "int8" in last) == (False, True)


def test_a_failed_compile_keeps_the_stages_before_it(tmp_path):
    with pytest.raises(tosaic.GoalNotMet):
        tosaic.compile(MODEL, (SAMPLES[0],), calibration=SAMPLES, dump=tmp_path, sram=16)
    assert "Conv" in dumped(tmp_path)[0]
