"""Stands in for ExecuTorch's stock Ethos-U backend, inside ExecuTorch's own runtime."""

import ctypes
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

_CACHE_BYTES = 1 << 16
BLOCKS = [
    "vela_bin_stream",
    "cmd_data",
    "weight_data",
    "scratch_size",
    "inputs",
    "outputs",
    "vela_end_stream",
]


def read_blocks(payload, named_data=None, magic=b"COP1"):
    """Keeps to the rules of ExecuTorch's backends/arm/runtime/VelaBinStream.cpp."""
    blocks, position = {}, 0
    while position < len(payload):
        name, size, external = struct.unpack_from("<16sIB", payload, position)
        content = payload[position + 32 :][:size]
        assert not external or size == 64
        blocks[name.rstrip(b"\0").decode()] = named_data(content) if external else content
        position += 32 + (size + 15) // 16 * 16
    assert (list(blocks), position) == (BLOCKS, len(payload))
    assert blocks["cmd_data"].startswith(magic)
    for side in ("inputs", "outputs"):
        count, *words = np.frombuffer(blocks[side], "<i4").tolist()
        blocks[side] = np.reshape(words, (count, 9))  # Six sizes, element size, offset, region.
    return blocks


class RecordingBackend:
    """Does with the payload what the stock backend does, over a RecordingNpu."""

    def __init__(self, library):
        self.npu, self._library = None, library
        pointers, sizes = ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(ctypes.c_size_t)
        arguments = ctypes.c_void_p, ctypes.c_size_t, pointers, sizes, ctypes.c_int
        self._callback = ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(self._execute)
        pointer = ctypes.cast(self._callback, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(library, "on_execute").value = pointer

    def _named_data(self, key):
        size, find = ctypes.c_size_t(), self._library.find_named_data
        find.restype = ctypes.c_void_p
        address = find(key, ctypes.byref(size))
        assert address % 16 == 0
        return ctypes.string_at(address, size.value)

    def _execute(self, payload, payload_bytes, tensors, sizes, count):
        blocks = read_blocks(ctypes.string_at(payload, payload_bytes), self._named_data)
        (arena_bytes,) = struct.unpack("<I", blocks["scratch_size"])
        commands, weights, arena, cache = (
            torch.tensor(np.frombuffer(content, "u1"))
            for content in (
                blocks["cmd_data"],
                blocks["weight_data"],
                bytes(arena_bytes),
                bytes(_CACHE_BYTES),
            )
        )
        ports, input_count = [*blocks["inputs"], *blocks["outputs"]], len(blocks["inputs"])
        assert payload % 16 == 0
        assert sizes[:count] == [port[:7].prod() for port in ports]
        assert all(port[7] + port[:7].prod() <= arena_bytes and port[8] == 1 for port in ports)
        for i in range(input_count):
            ctypes.memmove(arena.data_ptr() + int(ports[i][7]), tensors[i], sizes[i])
        regions = weights, arena, cache
        bases, lengths = [x.data_ptr() for x in regions], [len(x) for x in regions]
        status = self.npu.answer(commands.data_ptr(), len(commands), bases, lengths, 3)
        for i in range(input_count, count):
            ctypes.memmove(tensors[i], arena.data_ptr() + int(ports[i][7]), sizes[i])
        return status


def registered(folder):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    import executorch.extension.pybindings.portable_lib
    import executorch.kernels.quantized

    package, library = Path(executorch.__path__[0]), folder / "backend.so"
    source = Path(__file__).parent / "driver" / "recording_backend.cpp"
    includes = [package / "include", package / "include/executorch/runtime/core/portable_type/c10"]
    flags = ["-std=c++17", "-shared", "-fPIC", "-DC10_USING_CUSTOM_GENERATED_MACROS"]
    flags += [f"-I{folder}" for folder in includes]
    subprocess.run(
        ["g++", *flags, source, package / "lib/libexecutorch.so", "-o", library], check=True
    )
    return RecordingBackend(ctypes.CDLL(str(library)))
