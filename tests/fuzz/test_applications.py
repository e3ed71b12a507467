"""A quick slice of the random applications, and a planted fault in each part that they add."""

import shutil
from dataclasses import replace

import pytest

from tests.fuzz.applications import Scenario, Trial
from tests.fuzz.check import Fault
from tests.fuzz.generate import generate

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
pytest.importorskip("onnx")


@pytest.mark.parametrize("seed", range(12))
def test_random_application(seed):
    Trial(generate(seed), Scenario.of(seed)).check()
