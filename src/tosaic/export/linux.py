"""A stream as Arm's Linux driver takes it, as from Vela's --separate-io-regions and COP2."""

import struct
from dataclasses import replace
from itertools import accumulate

from tosaic.errors import InvalidInput
from tosaic.export.deployment import Deployment
from tosaic.program.memory import stored_bytes
from tosaic.targets import EthosU
from tosaic.targets.allocation import aligned
from tosaic.targets.ethos_u.stream.state import relocate_ports
from tosaic.targets.ethos_u.vela.compiler import Placement

_INPUTS, _OUTPUTS = 3, 4
"""Regions. The ports lie in them one after another."""
_COP1 = struct.Struct("<8x8s16x")
"""Around the words that name the NPU."""
_COMMAND_STREAM, _LOCAL_ADDRESSING = 1, 2


def for_linux(deployment: Deployment) -> Deployment:
    npu, target = deployment.npu, deployment.target
    assert isinstance(target, EthosU)
    wanted = []
    for region, ports in ((_INPUTS, deployment.graph_inputs), (_OUTPUTS, deployment.graph_outputs)):
        sizes = list(map(stored_bytes, ports))
        offsets = accumulate(map(aligned, sizes), initial=0)
        wanted.append(tuple(Placement(region, *x) for x in zip(offsets, sizes, strict=False)))
    reads, writes = (tuple((x.region, x.offset) for x in places) for places in wanted)
    moved = relocate_ports(npu, target, reads, writes)
    ports = deployment.graph_inputs + deployment.graph_outputs
    for port, place in zip(ports, moved.inputs + moved.outputs, strict=True):
        if place and place.region not in (_INPUTS, _OUTPUTS):
            raise InvalidInput(
                f"the Linux driver gives each port a buffer, and Vela laid {port.name} over "
                "another tensor",
                "return each result once and no input as it is, or export for a Cortex-M",
            )
    stream = _cop2(moved.command_stream, moved.fast_scratch_bytes)
    moved = replace(moved, command_stream=stream, inputs=wanted[0], outputs=wanted[1])
    return replace(deployment, step=replace(deployment.step, npu=moved))


def _cop2(cop1: bytes, cache_bytes: int) -> bytes:
    """As CreateDriverPayload2 in Vela's custom_operator_ethosu.hpp lays it out."""
    (npu,), commands = _COP1.unpack_from(cop1), cop1[_COP1.size :]
    fields = npu + struct.pack("<IQ", _LOCAL_ADDRESSING, cache_bytes)
    metadata = b"VEUM" + struct.pack("<HHI", 1, 0, len(fields)) + fields + b"\xff" * 4
    entry = struct.pack("<I", len(metadata)) + metadata + commands
    body = struct.pack("<II", _COMMAND_STREAM, len(entry)) + entry
    return b"".join([b"COP2", struct.pack("<HHQ", 1, 0, len(body)), body])
