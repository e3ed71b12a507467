"""The C bundle as firmware, on QEMU's Cortex-M55: it must give what `program.run` does."""

import warnings

import pytest
import torch
from torch import nn

import tosaic
from tests.support import signature_of
from tests.support.compiled import camera, ear, notebook, randn, seeded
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


class Detector(nn.Module):
    """The NPU, a selection whose length depends on the data, and state that the CPU updates."""

    def __init__(self):
        super().__init__()
        self.body, self.embed, self.head = nn.Linear(8, 6), nn.Embedding(300, 16), nn.Linear(16, 4)
        self.register_buffer("seen", torch.zeros(4, 4))

    def forward(self, x, row):
        y = self.body(x)
        z = self.head(self.embed(y[:, 0].topk(3).indices))
        self.seen.index_copy_(0, row, z[:1])
        return y[y[:, 1] > 0.2], self.seen.exp()


@pytest.mark.parametrize("target", ["himax-we2", "ethos-u85-256"])
def test_steps_on_the_cpu(tmp_path, monkeypatch, target):
    monkeypatch.setattr(c_bundle, "_MOST_IN_SOURCE", 4000 if target == "himax-we2" else 1 << 20)
    samples = [(randn(12, 8, seed=i), torch.tensor([i % 4])) for i in range(16)]
    options = {"fallback": "cpu", "capacity": 5, "on_cpu": "embed", "calibration": samples}
    program = tosaic.compile(seeded(Detector), samples[0], target=target, **options)
    signature, overflows = signature_of(program), []
    with firmware(program, tmp_path, "-ffp-contract=fast") as device, warnings.catch_warnings():
        warnings.simplefilter("ignore", tosaic.TosaicWarning)
        assert device.selftest() == 0
        for inputs in samples[:8]:
            stored = device.stored(*inputs)
            torch.testing.assert_close(
                signature.decode(stored), program.run(*inputs), rtol=0, atol=0
            )
            overflows.append(bool(stored[-1]))
    assert set(overflows) == {False, True}
    assert "Only the first *net_output_" in (tmp_path / "net.h").read_text()


def test_no_npu_at_all(tmp_path):
    model, x = nn.Sequential(seeded(nn.Linear, 8, 8), nn.Softmax(1)).eval(), randn(16, 8)
    program = tosaic.compile(model, (x[:1],), calibration=[x], fallback="cpu", on_cpu="*")
    with firmware(program, tmp_path) as device:
        assert device.selftest() == 0
        assert torch.equal(device.run(x[:1]), program.run(x[:1]))
        assert not device.npu.arenas
