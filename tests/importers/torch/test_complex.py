"""Complex tensors and Fourier transforms, against PyTorch."""

# ruff: noqa: E501

import pytest
import torch
from torch import fft, nn
from torch.nn import functional as F

import tosaic
from tests.support import as_module, sqnr_db
from tosaic import ops
from tosaic.importers.loading import import_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FLOAT = "TOSA-1.0+FP"
MIX = torch.randn(6, 4, dtype=torch.cfloat, generator=torch.Generator().manual_seed(0))


def stft(x, size, hop=None, width=None, **options):
    window = torch.hann_window(width or size)
    return torch.stft(x, size, hop, width, window, **{"return_complex": True, **options})


def istft(z, size, hop=None, width=None, **options):
    return torch.istft(z, size, hop, width, torch.hann_window(width or size), **options)


def writes(z, x):
    z = z.clone()
    z[:, 2:] *= 1j
    z.real[0] = x[1]
    torch.view_as_real(z)[2].mul_(3)
    pairs = torch.stack([x, -x], -1)
    torch.view_as_complex(pairs)[1] = z[1]
    return z, pairs


def real(*shape):
    return torch.float, shape


def imaginary(*shape):
    return torch.cfloat, shape


Z, X = imaginary(3, 6), real(3, 6)
# fmt: off
CASES = {
    "sums": (lambda z, x: (z + x, 2j - z, x + 1j, -z.sum(0), z.mean(), z.add(z, alpha=2)), Z, X),
    "products": (lambda z, x: (z * z.flip(1).conj(), x * z, x * 2j, z * (1 - 2j), z @ MIX), Z, X),
    "quotients": (lambda z, x: (z / x, x / z, z / z.roll(1), z / 2j, z.reciprocal()), Z, X),
    "polar": (lambda z, x: (z.abs(), z.angle(), z.sgn(), torch.polar(x.abs(), x), (1j * x).exp()), Z, X),
    "powers": (lambda z: (z**2, z**0.3, z.sqrt(), z.log(), 2**z, z.abs() ** 3, z.square()), Z),
    "moves": (lambda z, x: (z.mH, z[:, ::2], torch.cat([z, x]), F.pad(z, (1, 2)), z.where(x > 0, 1j)), Z, X),
    "conversions": (lambda z, x: (z.conj().imag, x.to(z.dtype), z.float(), z == z.flip(1), z.norm()), Z, X),
    "einsum": (lambda z: torch.einsum("ab,bc->ca", z, MIX), Z),
    "writes": (writes, Z, X),
    "fft": (lambda z, x: (fft.fft(z), fft.ifft(z, 8), fft.fft(x, dim=0), fft.ifft(x, norm="ortho")), Z, X),
    "real fft": (lambda z, x: (fft.rfft(x, 7), fft.irfft(z), fft.irfft(z, 7), fft.hfft(z), fft.ihfft(x)), Z, X),
    "two axes": (lambda z, x: (fft.fftshift(fft.fft2(z)), fft.rfft2(x), fft.irfft2(z), fft.ifftn(z)), Z, X),
    "factored": (lambda z, x: (fft.ifft(z), fft.rfft(x), fft.irfft(z, 750)), imaginary(2, 600), real(1024)),
    "stft": (lambda x: (stft(x, 32), stft(x[0], 32, 5, 20, normalized=True, center=False)), real(2, 99)),
    "stft, other forms": (lambda z, x: (stft(z, 16), stft(x, 16, onesided=False, return_complex=False)), imaginary(50), real(50)),
    "stft, factored": (lambda x: (stft(x, 512, 160, 400), stft(x, 1024, 700)), real(1, 2000)),
    "istft": (lambda z: (istft(z, 16), istft(z[0], 16, 5, 12, normalized=True, length=33)), imaginary(2, 9, 8)),
    "istft, two-sided": (lambda z: istft(z, 16, onesided=False, return_complex=True), imaginary(16, 5)),
}
# fmt: on


def as_reals(tree):
    leaves = torch.utils._pytree.tree_leaves(tree)
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in leaves]


@pytest.mark.parametrize("name", CASES)
def test_matches_pytorch(name):
    torch.manual_seed(0)
    function, *inputs = CASES[name]
    example, unseen = ([torch.randn(s, dtype=kind) for kind, s in inputs] for _ in range(2))
    program = tosaic.compile(as_module(function), tuple(example), target=FLOAT)
    torch.testing.assert_close(program.run(*unseen), function(*unseen), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "power", [torch.square, lambda x: x**2, lambda x: x.pow(2.0), lambda x: x * x]
)
def test_a_power_spectrum_takes_no_root(power):
    model = as_module(lambda x: power(fft.rfft(x).abs()))
    graph = import_model(model, (torch.randn(8),)).module.graph
    assert not any(isinstance(node.op, ops.Function | ops.Pow) for node in graph.nodes)


class Oscillator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("phase", torch.ones(4, dtype=torch.cfloat))

    def forward(self, z):
        self.phase = self.phase * (0.6 + 0.7j) + z
        return self.phase


def test_ports_and_state_may_be_complex(tmp_path):
    torch.manual_seed(0)
    model, stream = Oscillator().eval(), torch.randn(200, 4, dtype=torch.cfloat)
    tosaic.compile(model, (stream[0],), calibration=stream, precision="int16").save(tmp_path)
    program, unseen = tosaic.load(tmp_path), torch.randn(8, 4, dtype=torch.cfloat)
    assert program.inputs[0].shape == (4, 2)
    actual, expected = ([run(z) for z in unseen] for run in (program.run, model))
    assert sqnr_db(as_reals(expected), as_reals(actual)) > 60


@pytest.mark.parametrize("size", [64, 512])
def test_a_loud_tone_does_not_leak_into_quiet_bins(size):
    torch.manual_seed(0)
    tones = torch.sin(torch.rand(33, 1, 1) * 3 * torch.arange(size))
    program = tosaic.compile(as_module(fft.rfft), (tones[0],), calibration=tones, precision="int16")
    tone = 0.9 * torch.sin(torch.arange(size) * 0.77)[None]
    assert sqnr_db(as_reals(fft.rfft(tone)), as_reals(program.run(tone))) > 60  # 8-bit weights: 50.
    assert program.report.verified
    assert program.report.flash_bytes < 40_000  # One matrix of 512 points would take 500,000.


def test_what_has_no_form_on_the_parts_is_refused():
    (obstacle,) = tosaic.check(as_module(lambda z: (z.atanh() * 2).abs()), (MIX,))
    assert "atanh" in obstacle.cause
