"""Stands in for an NPU behind tests/driver. It cannot execute commands: it checks each call against
Vela's output, and computes with Arm's reference model at the offsets that Vela chose."""

import ctypes
from itertools import combinations

import numpy as np
import tosa_reference_model as reference

_INVOKE = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_void_p,
    ctypes.c_int,
    ctypes.POINTER(ctypes.c_uint64),
    ctypes.POINTER(ctypes.c_size_t),
    ctypes.c_int,
)


class RecordingNpu:
    def __init__(self, library, *programs):
        self.programs = {program.npu.command_stream: program for program in programs}
        self.arenas = []
        """The arena's address at each call."""
        self.status = 0
        self.corrupt = False
        if library:
            self._callback = _INVOKE(self.answer)
            pointer = ctypes.cast(self._callback, ctypes.c_void_p).value
            ctypes.c_void_p.in_dll(library, "on_invoke").value = pointer

    def answer(self, *call):
        try:
            self._invoke(*call)
        except Exception as error:  # It cannot cross the C code, so it becomes the driver's error.
            print(f"the driver was called wrongly: {error!r}")
            return -99
        return self.status

    def _invoke(self, commands, command_bytes, bases, sizes, count):
        program = self.programs[ctypes.string_at(commands, command_bytes)]
        npu, state = program.npu, program.signature.state
        needed = [len(npu.weights), npu.scratch_bytes, npu.fast_scratch_bytes]
        regions = [(bases[i], size) for i, size in enumerate(needed) if size]
        assert all(i < count and sizes[i] >= size for i, size in enumerate(needed) if size)
        assert all(address % 16 == 0 for address in [commands, *bases[:count]])
        assert all(a + m <= b or b + n <= a for (a, m), (b, n) in combinations(regions, 2))
        assert ctypes.string_at(bases[0], needed[0]) == npu.weights
        self.arenas.append(bases[1])

        def read(port, place):
            dtype = port.dtype.removeprefix("u")
            if place is None:
                return np.zeros(port.device_shape, dtype)
            raw = ctypes.string_at(bases[place.region] + place.offset, place.size)
            return np.frombuffer(raw, dtype).reshape(port.device_shape).copy()

        inputs = list(map(read, program.inputs + state, npu.inputs))
        outputs, status = reference.run(program.tosa, inputs)
        assert status == reference.GraphStatus.TOSA_VALID
        for index in (1, 2):  # A real run leaves nothing else in working memory intact.
            if needed[index]:
                ctypes.memset(bases[index], 0xA5, needed[index])
        if self.corrupt:
            outputs[0].flat[-1] ^= 1
        for value, place in zip(outputs, npu.outputs, strict=True):
            assert value.nbytes == place.size
            ctypes.memmove(bases[place.region] + place.offset, value.tobytes(), place.size)
