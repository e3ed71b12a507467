"""The C bundle: built for the host and run against a recording driver, and built for Cortex-M55."""

import ctypes
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support import signature_of
from tests.support.compiled import camera, ear
from tests.support.handmade import (
    awkward,
    cnn,
    int8_input,
    noise,
    program_of,
    streaming,
    with_ports,
)
from tests.support.recording_npu import DRIVER, WARNINGS, RecordingNpu, build_with_driver
from tosaic import tosa
from tosaic.ir import DType, Graph, Input, TensorType

HOSTILE_NAMES = ["*/ #error\n", "in-put", "IN.PUT", "", "int", "größe", "in_put_2"]


def needs(*tools):
    missing = [tool for tool in tools if not shutil.which(tool)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


pytestmark = needs("gcc")


def port_array(library, side, port):
    accessor = library[f"net_{side}_{port.name}"]
    accessor.restype = ctypes.POINTER(np.ctypeslib.as_ctypes_type(port.dtype))
    return np.ctypeslib.as_array(accessor(), port.device_shape)


def weightless():
    """A uint8 image and a mask in, a mask out, and no constants."""
    image, mask = int8_input(16), Input("mask", TensorType((16,), DType.BOOL))()
    results = tosa.Reverse(0)(image), tosa.Reverse(0)(mask)
    program = program_of(Graph((image, mask), results), "ethos-u85-256")
    kinds = [
        {"dtype": d, "torch_dtype": d, "scale": None, "zero_point": None} for d in ("uint8", "bool")
    ]
    inputs, outputs = (
        tuple(replace(port, **kind) for port, kind in zip(ports, kinds, strict=True))
        for ports in (program.inputs, program.outputs)
    )
    program = with_ports(program, inputs, outputs)
    return program


PROGRAMS = {
    "shared_sram": cnn,
    "dedicated_sram": lambda: cnn("ethos-u85-256"),
    "awkward": awkward,
    "camera": camera,
    "every_kind_of_state": ear,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_calls_match_the_simulator(tmp_path, name):
    program = PROGRAMS[name]()
    program.export(tmp_path / "net.c")
    library = build_with_driver(tmp_path)
    npu = RecordingNpu(library, program)
    for step in range(6):
        if step == 4:
            program.reset()
            library.net_reset()
        inputs = noise(program, step)
        for port, x in zip(program.inputs, inputs, strict=True):
            port_array(library, "input", port)[:] = port.encode(x).numpy()
        assert library.net_invoke() == 0
        stored = [port_array(library, "output", port) for port in program.outputs]
        torch.testing.assert_close(
            signature_of(program).decode(stored), program.run(*inputs), rtol=0, atol=0
        )
    assert len(npu.arenas) == 6


@pytest.mark.parametrize(("make", "steps"), [(camera, 1), (ear, 2), (weightless, 1)])
def test_selftest_passes_and_can_fail(tmp_path, make, steps):
    program = make()
    program.export(tmp_path / "net.c")
    library = build_with_driver(tmp_path)
    npu = RecordingNpu(library, program)
    assert library.net_selftest() == 0
    npu.corrupt = True
    assert library.net_selftest() == steps
    npu.status = -1
    assert library.net_selftest() == -1
    assert ctypes.c_int.in_dll(library, "reservations").value == 0


def test_helpers_round_as_the_ports_do(tmp_path):
    program = awkward()
    program.export(tmp_path / "net.c")
    library = build_with_driver(tmp_path)
    for port, result in zip(program.inputs[1:], program.outputs, strict=False):
        kind = np.ctypeslib.as_ctypes_type(port.dtype)
        quantize = ctypes.CFUNCTYPE(kind, ctypes.c_float)((f"net_quantize_{port.name}", library))
        dequantize = ctypes.CFUNCTYPE(ctypes.c_float, kind)(
            (f"net_dequantize_{result.name}", library)
        )
        reals = torch.cat([torch.arange(-400, 400) * 0.025, torch.tensor([-1e30, 1e4, torch.inf])])
        flat = replace(port, shape=(803,), device_shape=(803,), permutation=(0,))
        stored = flat.encode(reals)
        assert [quantize(x) for x in reals.tolist()] == stored.tolist()
        assert [dequantize(x) for x in stored.tolist()] == pytest.approx(
            flat.decode(stored).tolist()
        )


@pytest.mark.parametrize("shared", [False, True])
def test_two_models_in_one_image(tmp_path, shared):
    first, second = cnn(), streaming()
    first.export(tmp_path / "first.c")
    second.export(tmp_path / "second.h")
    (tmp_path / "board.c").write_text(
        '#include "first.h"\n#include "second.h"\n'
        "uint8_t pool[FIRST_ARENA_BYTES] __attribute__((aligned(FIRST_ARENA_ALIGNMENT)));\n"
    )
    library = build_with_driver(tmp_path, *["-DFIRST_ARENA=pool", "-DSECOND_ARENA=pool"] * shared)
    npu = RecordingNpu(library, first, second)
    assert (library.first_selftest(), library.second_selftest()) == (0, 0)
    assert len(set(npu.arenas)) == (1 if shared else 2)


def test_any_names_give_valid_c(tmp_path):
    program = awkward(names=HOSTILE_NAMES)
    files = [
        "2 fast",
        "string",
        "ethosu",
        "ethosu_driver",
        "模型",
        "---",
        'a"b$(c);',
        "int",
        "My.Net",
    ]
    names = [program.export(tmp_path / f"{file}.C")[0].stem for file in files]
    assert len(set(names)) == len(files)
    library = build_with_driver(tmp_path)
    npu = RecordingNpu(library, program)
    assert [library[f"{name}_selftest"]() for name in names] == [0] * len(npu.arenas) == [0] * 9


@needs("cmake", "make", "arm-none-eabi-gcc")
def test_links_for_cortex_m55_without_a_heap(tmp_path):
    camera().export(tmp_path / "my models" / "eyes", format="c")
    ear().export(tmp_path / "ears.c")
    (tmp_path / "main.cpp").write_text(
        '#include "eyes.h"\n#include "ears.h"\n'
        "int main() { return eyes_selftest() + ears_selftest() + ears_quantize_input(1.0f); }\n"
    )
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.16)
        project(firmware C CXX)
        add_compile_options({" ".join(WARNINGS)})
        add_library(ethosu_core_driver "{DRIVER}/recording_driver.c")
        target_include_directories(ethosu_core_driver PUBLIC "{DRIVER}")
        include("my models/eyes/eyes.cmake")
        include(ears.cmake)
        add_executable(firmware main.cpp)
        set_target_properties(firmware PROPERTIES LINKER_LANGUAGE C)
        target_link_libraries(firmware PRIVATE tosaic::eyes tosaic::ears -nostartfiles -emain)
    """)
    flags = "-mcpu=cortex-m55 -mthumb -mfloat-abi=hard -Os"
    settings = {
        "SYSTEM_NAME": "Generic",
        "TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
        "C_COMPILER": "arm-none-eabi-gcc",
        "CXX_COMPILER": "arm-none-eabi-g++",
        "C_FLAGS": flags,
        "CXX_FLAGS": f"{flags} -fno-exceptions",
    }
    definitions = [f"-DCMAKE_{key}={value}" for key, value in settings.items()]
    subprocess.run(["cmake", "-B", "build", *definitions], cwd=tmp_path, check=True)
    subprocess.run(["cmake", "--build", "build"], cwd=tmp_path, check=True)
    listing = subprocess.check_output(
        ["arm-none-eabi-nm", tmp_path / "build" / "firmware"], text=True
    )
    symbols = {name: (int(at, 16), kind) for at, kind, name in map(str.split, listing.splitlines())}
    assert not {"malloc", "_malloc_r", "_sbrk"} & symbols.keys()
    for name in ("eyes_arena", "ears_cache", "ears_arena"):  # Aligned, and taking no flash.
        assert (symbols[name][0] % 32, symbols[name][1]) == (0, "b")
