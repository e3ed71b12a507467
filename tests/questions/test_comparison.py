import json

from torch import nn

import tosaic


def test_totals_ports_and_layers(model, coarse, samples, tmp_path):
    longer = nn.Sequential(*model, nn.Softmax(1)).eval()
    wide = tosaic.compile(longer, (samples[:1],), calibration=[samples], precision="int16")
    wide.save(tmp_path)
    result = tosaic.compare(coarse, tmp_path)
    assert result.totals["cycles"] == (coarse.report.cycles, wide.report.cycles)
    assert [port[:5] for port in result.ports["input"]] == ["int8[", "int16"]
    assert sum((x.of("cycles")[1] or 0) - (x.of("cycles")[0] or 0) for x in result.layers) == (
        wide.report.cycles - coarse.report.cycles
    )
    assert "int8, int4 weights → int16" in str(result)
    assert "only in B" in str(result)
    assert json.loads(result.to_json())["layers"][0]["before"] is None


def test_a_program_does_not_differ_from_itself(coarse):
    result = tosaic.compare(coarse, coarse)
    assert (result.ports, result.layers) == ({}, ())
    assert "No layer differs" in str(result)
