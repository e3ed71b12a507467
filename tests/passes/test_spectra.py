"""Logarithms of spectra keep their accuracy at any level, however the front end is written."""

import math

import pytest
import torch
from torch.nn import functional as F

import tosaic
from tests.support import as_module, run_on_reference_model, sqnr_db
from tosaic.importers.loading import import_model
from tosaic.ir import evaluate
from tosaic.ops.peaks import OverPeak
from tosaic.passes import simplify

SIZE, HOP = 128, 48
WINDOW = torch.hann_window(SIZE)
ANGLES = 2 * math.pi / SIZE * torch.outer(torch.arange(65.0), torch.arange(SIZE + 0.0))
COSINES, SINES = ANGLES.cos() * WINDOW, ANGLES.sin() * WINDOW
FILTERS = (1 - (torch.arange(65) - 4 * torch.arange(1, 16)[:, None]).abs() / 4).clamp(min=0)


def stft(x, **options):
    return torch.stft(x / 32768, SIZE, HOP, window=WINDOW, return_complex=True, **options)


def by_convolutions(x):
    parts = (F.conv1d(x[:, None] / 32768, w[:, None], None, HOP, 8) for w in (COSINES, SINES))
    return (FILTERS @ sum(part**2 for part in parts) + 1e-6).log()


def by_products(x):
    frames = (x / 32768).unfold(1, SIZE, HOP)
    frames = frames - frames.mean(-1, keepdim=True)
    return (((frames @ COSINES.T) ** 2 + (frames @ SINES.T) ** 2) @ FILTERS.T + 1e-6).log()


FRONT_ENDS = {
    "log-mel": lambda x: (FILTERS @ stft(x).abs().pow(2.0) + 1e-6).log(),
    "decibels": lambda x: 10 * (FILTERS @ stft(x).abs().square()).clamp(min=1e-10).log10(),
    "magnitudes": lambda x: (FILTERS @ stft(x).abs() + 1e-3).log(),
    "pairs": lambda x: (FILTERS @ torch.view_as_real(stft(x)).pow(2).sum(-1) + 1e-6).log(),
    "one frame": lambda x: (FILTERS @ stft(x[:, :SIZE], center=False).abs() ** 2 + 1e-6).log(),
    "by convolutions": by_convolutions,
    "by products": by_products,
}


def vowels(count):
    """As PCM, with noise 50 dB down, at levels 40 dB apart."""
    pitch, level, phase = torch.rand(3, count, 1, 1)
    harmonic, time = torch.arange(1.0, 16)[:, None], torch.arange(768) + 999 * phase
    tones = (torch.sin((0.05 + 0.1 * pitch) * harmonic * time) / harmonic**2).sum(1, keepdim=True)
    return (20000 * 0.01**level * (tones + 0.003 * torch.randn(tones.shape))).round().short()


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_a_front_end_takes_pcm_at_any_level(name):
    torch.manual_seed(0)
    function, calibration, unseen = FRONT_ENDS[name], vowels(32), vowels(16)
    unseen[0] = 0
    program = tosaic.compile(as_module(function), (calibration[0],), calibration=calibration)
    assert program.inputs[0].dtype == "int16"
    assert program.report.verified
    actual = torch.stack([run_on_reference_model(program, x)[0] for x in unseen[1:]])
    assert sqnr_db(torch.stack([function(x) for x in unseen[1:]]), actual) > 30
    assert program.run(unseen[0]).max() <= actual.quantile(0.01)


NOT_BY_FRAME = {
    "an offset inside": lambda x: ((stft(x).real + 0.1) ** 2).log(),
    "unequal powers": lambda x: (stft(x).abs() + stft(x).abs() ** 2).log(),
    "a sign": lambda x: (stft(x).real + 99).log(),
    "frames are mixed": lambda x: (stft(x).abs() ** 2).cumsum(2).log(),
}


@pytest.mark.parametrize("name", [*FRONT_ENDS, *NOT_BY_FRAME])
def test_the_meaning_is_kept(name):
    torch.manual_seed(0)
    function, x = (FRONT_ENDS | NOT_BY_FRAME)[name], vowels(1)[0] * torch.logspace(0, -1, 768)
    graph = simplify(import_model(as_module(function), (x,)).module, floating=False).graph
    assert name in NOT_BY_FRAME or any(isinstance(node.op, OverPeak) for node in graph.nodes)
    assert sqnr_db(function(x), evaluate(graph, [x])[0]) > 70
