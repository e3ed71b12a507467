"""A linear layer of few rows and coarse weights, whose input goes in as two rows of bytes."""

import pytest
import torch
from torch import nn

import tosaic
from tests.support import sqnr_db
from tests.support.compiled import randn, seeded
from tests.support.recording_npu import check_on_the_reference_and_the_npu
from tosaic.targets.ethos_u import byte_slicing


def compiled(model, samples):
    options = {"target": "ethos-u85-256", "precision": "int16", "calibration": samples}
    return tosaic.compile(model, (samples[0],), **options)


@pytest.mark.parametrize("rows", [1, 5])
def test_it_is_faster_and_keeps_all_16_bits(rows, monkeypatch):
    """The weights are exact, and one huge channel leaves the others only their low bytes."""
    model = seeded(nn.Linear, 512, 600).requires_grad_(False)
    model.weight.copy_((3 * randn(600, 512)).round() / 64)
    model.weight[:, 0], model.weight[:, 1] = 0, 127 / 64
    samples = randn(24, rows, 512, seed=1)
    samples[..., 0] *= 30
    samples, unseen = list(samples[:16]), list(samples[16:])

    def accuracy(program):
        return sqnr_db(model(torch.stack(unseen)), torch.stack([*map(program.run, unseen)]))

    program = compiled(model, samples)
    monkeypatch.setattr(byte_slicing, "_gains", lambda *_: False)
    plain = compiled(model, samples)
    assert program.report.cycles < 0.8 * plain.report.cycles
    assert accuracy(program) > max(accuracy(plain) - 3, 40)
    assert not any("miscompiled" in note for note in program.report.notes)
    check_on_the_reference_and_the_npu(program, (1000 * unseen[0],))
