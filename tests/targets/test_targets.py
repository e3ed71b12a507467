"""Target names and Vela configuration files. Vela's own reader supplies the expected figures."""

import pytest
from ethosu.vela.architecture_features import CONFIG_FILES_PATH, ArchitectureFeatures

from tosaic import InvalidInput
from tosaic.targets import EthosU, all_targets, resolve_target

BOARD = """
[System_Config.Base]
core_clock=400e6
axi0_port=Sram
axi1_port=OffChipFlash
Sram_clock_scale=1.0
OffChipFlash_clock_scale=0.25

[Memory_Mode.Board]
const_mem_area=Axi1
arena_mem_area=Axi0
cache_mem_area=Axi0
arena_cache_size=65536
"""
NPUS = [target for target in all_targets() if isinstance(target, EthosU) and not target.board]


@pytest.mark.parametrize("target", [*NPUS, EthosU("ethos-u85-256", None, "sram_only")], ids=str)
def test_facts_agree_with_vela(target):
    ini = [f"{CONFIG_FILES_PATH}/Arm/vela.ini"]
    vela = ArchitectureFeatures(
        ini, target.name, target.system_config, target.memory_mode, 3, False, None
    )
    rates = vela.memory_bandwidths_per_cycle
    assert target.clock_hz == vela.core_clock
    assert target.macs == vela.num_macs_per_cycle * vela.ncores
    assert target.weight_bytes_per_cycle == rates[vela.permanent_storage_mem_area]
    assert target.activation_bytes_per_cycle == rates[vela.feature_map_storage_mem_area]
    assert target.cache_bytes_per_cycle == rates[vela.fast_storage_mem_area]
    assert (target.arena_cache_size or vela.max_address_offset) == vela.arena_cache_size


@pytest.mark.parametrize(
    ("name", "precision", "expected"),
    [
        ("Ethos-U65-512", "int8", ("ethos-u65-512", False, "u65")),
        ("tosa-1.0+int", None, ("TOSA-1.0+INT", False, None)),
        ("TOSA-1.0+FP", None, ("TOSA-1.0+FP", True, None)),
        ("VGF", "int16", ("vgf", False, None)),
        ("vgf", "float32", ("vgf", True, None)),
    ],
)
def test_names(name, precision, expected):
    target = resolve_target(name, precision)
    assert (target.name, target.floating, getattr(target, "family", None)) == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: resolve_target("ethos-u55-129"), "did you mean ethos-u55-128"),
        (lambda: resolve_target("cuda"), "use one of .*vgf"),
        (lambda: resolve_target(None), "a name or a tosaic.EthosU"),
        (lambda: EthosU("ethos-u55-128", memory_mode="Shared"), "did you mean Shared_Sram"),
        (lambda: EthosU("ethos-u55-128", memory_mode="Dedicated_Sram"), "cannot write"),
        (lambda: EthosU("ethos-u55-128", config="missing.ini"), "cannot read missing.ini"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(InvalidInput, match=message):
        make()


def test_own_file(tmp_path):
    (tmp_path / "board.ini").write_text(BOARD, encoding="utf-8-sig")
    target = EthosU("ethos-u55-64", config=tmp_path / "board.ini")
    assert (target.system_config, target.memory_mode) == ("Base", "Board")
    assert (target.clock_hz, target.weight_bytes_per_cycle, target.arena_cache_size) == (
        4e8,
        2,
        65536,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("core_clock=1", "not a valid Vela configuration"),
        (BOARD.replace("400e6", "fast"), "not a valid Vela configuration"),
        (BOARD.replace("core_clock=400e6", ""), "no core_clock"),
        (BOARD.replace("Sram_clock_scale=1.0", ""), "no sram_clock_scale"),
        (BOARD.replace("core_clock=400e6", "inherit=System_Config.Base"), "not a valid"),
        (BOARD.split("[Memory")[0], r"no \[Memory_Mode.NAME\]"),
        (BOARD + "[System_Config.Other]\ninherit=System_Config.Base", "one of Base, Other"),
    ],
)
def test_bad_file(tmp_path, text, message):
    (tmp_path / "board.ini").write_text(text)
    with pytest.raises(InvalidInput, match=message):
        EthosU("ethos-u55-64", config=tmp_path / "board.ini")
