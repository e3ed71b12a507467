"""Each part of a program as entries of the manifest and files beside it, and back."""

import json
from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np
import torch

from tosaic.ports.camera import Camera
from tosaic.ports.port import Port, State
from tosaic.program.folder import SavedFolder, json_bytes
from tosaic.program.signature import Signature
from tosaic.program.structure import Structure
from tosaic.targets import EthosU, Target
from tosaic.targets.ethos_u.vela.compiler import NpuLayer, NpuProgram, Placement

Files = dict[str, bytes]


def write_signature(signature: Signature, files: Files) -> dict[str, Any]:
    for index, state in enumerate(signature.state):
        files[f"state{index}.bin"] = state.initial_bytes
    return {
        "inputs": [asdict(port) for port in signature.inputs],
        "outputs": [asdict(port) for port in signature.outputs],
        "state": [_entry(state, "initial") for state in signature.state],
        "structure": signature.structure.outline,
    }


def read_port(entry: dict[str, Any]) -> Port:
    return replace(Port(**_tupled(entry)), camera=entry["camera"] and Camera(**entry["camera"]))


def read_signature(saved: SavedFolder) -> Signature:
    def state(index: int, entry: dict[str, Any]) -> State:
        initial = torch.tensor(np.frombuffer(saved.read(f"state{index}.bin"), entry["dtype"]))
        return State(**_tupled(entry), initial=initial.reshape(entry["device_shape"]))

    return Signature(
        tuple(map(read_port, saved.manifest["inputs"])),
        tuple(map(read_port, saved.manifest["outputs"])),
        tuple(state(index, entry) for index, entry in enumerate(saved.manifest["state"])),
        Structure(saved.manifest["structure"]),
    )


def write_target(target: Target, files: Files) -> dict[str, Any]:
    entries: dict[str, Any] = {"target": target.name, "floating": target.floating}
    if isinstance(target, EthosU):
        entries |= {"system_config": target.system_config, "memory_mode": target.memory_mode}
        if target.config is not None:
            files["system.ini"] = target.ini.encode()
    return entries


def read_target(saved: SavedFolder) -> Target:
    entries = saved.manifest
    if "system_config" not in entries:
        return Target(entries["target"], entries["floating"])
    config = None
    if "system.ini" in saved and saved.read("system.ini"):
        config = saved.path / "system.ini"
    return EthosU(entries["target"], entries["system_config"], entries["memory_mode"], config)


def write_npu(npu: NpuProgram, files: Files) -> dict[str, Any]:
    files["commands.bin"], files["weights.bin"] = npu.command_stream, npu.weights
    files["npu_layers.json"] = json_bytes([_entry(layer) for layer in npu.layers])
    return _entry(npu, "command_stream", "weights", "layers") | {
        "inputs": [place and _entry(place) for place in npu.inputs],
        "outputs": [_entry(place) for place in npu.outputs],
    }


def read_npu(saved: SavedFolder) -> NpuProgram:
    entries = saved.manifest["npu"]
    rebuilt = {
        "command_stream": saved.read("commands.bin"),
        "weights": saved.read("weights.bin"),
        "inputs": tuple(place and Placement(**place) for place in entries["inputs"]),
        "outputs": tuple(Placement(**place) for place in entries["outputs"]),
        "layers": tuple(NpuLayer(**x) for x in json.loads(saved.read("npu_layers.json"))),
    }
    return NpuProgram(**entries | rebuilt)


def _entry(record: Any, *omitted: str) -> dict[str, Any]:
    return {f.name: getattr(record, f.name) for f in fields(record) if f.name not in omitted}


def _tupled(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(x) if isinstance(x, list) else x for key, x in entry.items()}
