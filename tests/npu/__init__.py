"""A functional model of Ethos-U, which runs the command streams that Vela writes.

Vela can accept a graph and then fuse or move its operators wrongly, and only running the result
shows that. The model follows what Vela's own generator assumes of each register. It knows nothing
of timing, and is no evidence about the silicon.
"""

import numpy as np

from tests.npu.u55 import U55
from tests.npu.u85 import U85


def run_command_stream(npu, target, inputs):
    """The bytes of each output, from each input's stored array."""
    machine = (U85 if target.family == "u85" else U55)(npu, target.macs)
    for place, x in zip(npu.inputs, inputs, strict=True):
        if place:
            machine.bytes(place.region, place.offset, x.nbytes)[:] = np.frombuffer(
                x.tobytes(), "u1"
            )
    machine.run(npu.command_stream)
    return [machine.bytes(y.region, y.offset, y.size).tobytes() for y in npu.outputs]
