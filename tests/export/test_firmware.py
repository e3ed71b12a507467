"""The C bundle as firmware, on QEMU's Cortex-M55: it must give what `program.run` does."""

import pytest
import torch

from tests.support.compiled import camera, ear, notebook
from tests.support.handmade import noise
from tests.support.qemu import firmware
from tosaic.export import c_bundle


@pytest.mark.parametrize("make", [camera, ear, notebook])
def test_equals_program_run(tmp_path, monkeypatch, make):
    monkeypatch.setattr(c_bundle, "_MOST_IN_SOURCE", 4000)  # Only the camera's are fewer.
    program = make()
    with firmware(program, tmp_path) as device:
        assert device.selftest() == 0
        for seed, (name, method) in enumerate(list(program.methods.items()) * 3):
            inputs = noise(method, seed)
            results = device.run(*inputs, method=name)
            torch.testing.assert_close(results, method.run(*inputs), rtol=0, atol=0)
        device.npu.corrupt = True
        assert device.selftest() > 0
