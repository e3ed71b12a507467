"""The report names the TOSA extensions that a portable graph needs."""

import re

import pytest
from torch import nn

import tosaic
from tests.support.compiled import randn, seeded


@pytest.mark.parametrize(
    ("last", "override", "needed"),
    [
        (nn.ReLU(), "int8", []),
        (nn.ReLU(), "int16", [("EXT-INT16", "0")]),
        (nn.Softmax(-1), "int8", [("EXT-INT16", "1")]),
    ],
)
def test_notes(last, override, needed):
    model, x = nn.Sequential(seeded(nn.Linear, 8, 8), last).eval(), randn(32, 8)
    options = {"target": "TOSA-1.0+INT", "calibration": [x], "overrides": {"*": override}}
    notes = " ".join(tosaic.compile(model, (x[:1],), **options).report.notes)
    assert re.findall(r"(EXT-\w+), for (\w+)", notes) == needed
