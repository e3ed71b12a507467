"""Models that are not a plain float module: TorchScript, quantised ones, and classes by name."""

import json

import pytest
import torch
from torch import nn
from torch.ao import quantization as eager
from torch.ao.nn.quantized import FloatFunctional
from torch.ao.quantization import quantize_fx

import tosaic
from tests.support import run_on_reference_model, sqnr_db
from tests.support.compiled import randn, seeded
from tosaic.cli import main

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLES, X = randn(32, 3, 8, 8), randn(1, 3, 8, 8, seed=1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave, self.skip = (
            eager.QuantStub(),
            eager.DeQuantStub(),
            FloatFunctional(),
        )
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.branch = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.Hardswish())
        self.head = nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 16))

    def forward(self, x):
        y = self.stem(self.enter(x))
        return self.leave(self.head(self.skip.add(y, self.branch(y))))


def by_eager(qat, convert):
    model = seeded(Net).train(qat)
    model.qconfig = (eager.get_default_qat_qconfig if qat else eager.get_default_qconfig)("x86")
    fuse = eager.fuse_modules_qat if qat else eager.fuse_modules
    model = (eager.prepare_qat if qat else eager.prepare)(
        fuse(model, ["stem.0", "stem.1", "stem.2"])
    )
    model(SAMPLES)
    model.apply(eager.disable_observer).eval()
    return eager.convert(model) if convert else model


def by_fx(convert):
    mapping = eager.get_default_qat_qconfig_mapping("x86")
    model = quantize_fx.prepare_qat_fx(seeded(Net).train(), mapping, (X,))
    model(SAMPLES)
    model.apply(eager.disable_observer).eval()
    return quantize_fx.convert_fx(model) if convert else model


QUANTISED = {
    "eager, converted": lambda: by_eager(qat=False, convert=True),
    "eager QAT": lambda: by_eager(qat=True, convert=False),
    "eager QAT, converted": lambda: by_eager(qat=True, convert=True),
    "FX QAT": lambda: by_fx(convert=False),
    "FX, converted": lambda: by_fx(convert=True),
}


@pytest.mark.parametrize("name", QUANTISED)
def test_a_quantised_model_keeps_its_scales_and_needs_no_data(name):
    model = QUANTISED[name]()
    program = tosaic.compile(model, (X,))
    (y,) = run_on_reference_model(program, X)
    assert (y - model(X)).abs().max() < 2.5 * program.outputs[0].scale
    steps = model(X) / program.outputs[0].scale
    assert (steps - steps.round()).abs().max() < 1e-3


@pytest.mark.parametrize("tool", ["dynamic", "torchao"])
def test_quantised_weights(tool):
    model = seeded(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 32), nn.ReLU(), nn.Linear(32, 16))
    )
    if tool == "dynamic":
        model = eager.quantize_dynamic(model)
    else:
        torchao = pytest.importorskip("torchao.quantization")
        torchao.quantize_(model, torchao.Int8WeightOnlyConfig())
    assert not tosaic.check(model, (X,))
    program = tosaic.compile(model, (X,), calibration=[SAMPLES], precision="int16")
    assert sqnr_db(model(X), program.run(X)) > (28 if tool == "dynamic" else 60)


@pytest.mark.parametrize("form", ["scripted", "traced"])
def test_torchscript(form, tmp_path):
    model = seeded(lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU()))
    script = torch.jit.script(model) if form == "scripted" else torch.jit.trace(model, X)
    script.save(tmp_path / "model.pt")
    for given in (script, tmp_path / "model.pt"):
        program = tosaic.compile(given, (X,), target="TOSA-1.0+FP")
        assert sqnr_db(model(X), run_on_reference_model(program, X)) > 90
    with pytest.raises(tosaic.InvalidInput, match="--input-shape"):
        tosaic.compile(tmp_path / "model.pt")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sizes_of_net.py").write_text("DEPTH = 5")
    (tmp_path / "my_net.py").write_text(
        "import torch, sizes_of_net\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(4, sizes_of_net.DEPTH)\n"
        "def make(): return Net()\n"
    )
    return seeded(nn.Linear, 4, 5)


def compile_from(source, *flags):
    shape = ["--input-shape", "1,4", "--target", "TOSA-1.0+FP", "-o", "out", "--json"]
    return main(["compile", source, *shape, *flags])


@pytest.mark.parametrize("source", ["my_net.py:Net", "my_net:make"])
def test_a_class_and_its_checkpoint(project, source):
    weights = {f"module.{key}": x for key, x in project.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": weights}, "best.pth")
    assert compile_from(source, "--checkpoint", "best.pth") == 0
    assert sqnr_db(project(X[0, 0, :1, :4]), tosaic.load("out").run(X[0, 0, :1, :4])) > 90


@pytest.mark.parametrize(
    ("source", "saved", "cause"),
    [
        ("my_net.py:Net", nn.Linear(4, 5), "does not unpickle code"),
        ("my_net.py:Net", nn.Linear(4, 6).state_dict(), "size mismatch"),
        ("my_net.py:Net", [1, 2], "no weights"),
        ("my_net.py:Nett", {}, "Nett"),
    ],
)
def test_what_cannot_be_loaded_is_named(project, capsys, source, saved, cause):
    torch.save(saved, "best.pth")
    assert compile_from(source, "--checkpoint", "best.pth") == 2
    assert cause in json.loads(capsys.readouterr().out)["cause"]
