"""A CPU step's graph as JSON, with each tensor in a file that is named after its content."""

import hashlib
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tosaic import ops
from tosaic.ir import Const, DType, Graph, Input, Node, Origin, Quant, TensorType
from tosaic.ops.host import OnCpu
from tosaic.ops.port_types import Convert
from tosaic.targets.cpu.operators import RULES

_RECORDS = (
    OnCpu, Const, Input, Convert, ops.Constraint, ops.FakeQuant, ops.Window, Origin, Quant,
    TensorType,
)  # fmt: skip
"""With the operators that have kernels, these are all that a file can make."""


def write_graph(graph: Graph, files: dict[str, bytes]) -> dict[str, Any]:
    def plain(x: Any) -> Any:
        if isinstance(x, Tensor):
            array = x.detach().numpy()
            content = array.tobytes()
            files[name := f"cpu-{hashlib.sha256(content).hexdigest()[:16]}.bin"] = content
            return {"is": "Tensor", "file": name, "dtype": array.dtype.name, "shape": array.shape}
        if isinstance(x, range):
            return {"is": "range", "start": x.start, "stop": x.stop, "step": x.step}
        if isinstance(x, DType):
            return {"is": "DType", "name": x.name}
        if isinstance(x, Graph):
            return {"is": "Graph"} | write_graph(x, files)
        if is_dataclass(x):
            return {"is": type(x).__name__} | {f.name: plain(getattr(x, f.name)) for f in fields(x)}
        if isinstance(x, float) and not np.isfinite(x):
            return {"is": "float", "text": str(x)}
        return list(map(plain, x)) if isinstance(x, tuple | list) else x

    number = {node: i for i, node in enumerate(graph.nodes)}
    return {
        "nodes": [
            plain((x.op, [number[operand] for operand in x.inputs], x.type, x.origin))
            for x in graph.nodes
        ],
        "inputs": [number[x] for x in graph.inputs],
        "outputs": [number[y] for y in graph.outputs],
    }


def read_graph(entries: dict[str, Any], read: Callable[[str], bytes]) -> Graph:
    def tensor(file: str, dtype: str, shape: tuple[int, ...]) -> Tensor:
        return torch.tensor(np.frombuffer(read(file), dtype)).reshape(shape)

    makers: dict[str, Callable[..., Any]] = {kind.__name__: kind for kind in (*RULES, *_RECORDS)}
    makers |= {
        "Tensor": tensor,
        "range": lambda start, stop, step: range(start, stop, step),
        "DType": lambda name: DType[name],
        "float": lambda text: float(text),
    }

    def made(x: Any) -> Any:
        if isinstance(x, dict) and x["is"] == "Graph":
            return read_graph(x, read)
        if isinstance(x, dict):
            return makers[x["is"]](**{key: made(value) for key, value in x.items() if key != "is"})
        return tuple(map(made, x)) if isinstance(x, list) else x

    nodes: list[Node] = []
    for op, operands, type, origin in made(entries["nodes"]):
        nodes.append(Node(op, tuple(nodes[i] for i in operands), type, origin))
    return Graph(*(tuple(nodes[i] for i in entries[side]) for side in ("inputs", "outputs")))
