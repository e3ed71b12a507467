"""The order of the axes in ports and state."""

import torch

from tosaic.ir import DType, Graph, Input, Module, TensorType
from tosaic.ops import Permute, concat, narrow, permute
from tosaic.passes import LayoutRequest, lay_out, layout


def caches(layers):
    """Each layer has a slot that is used in the model's order, and one used channels last."""
    plain, last = TensorType((1, 4, 6, 8), DType.FLOAT32), (0, 2, 3, 1)
    slots = {f"{kind}{i}": Input(f"{kind}{i}", plain)() for i in range(layers) for kind in "kv"}
    results = [permute(x, last) if name[0] == "k" else x for name, x in slots.items()]
    updates = [concat([narrow(x, 2, 1, 5), narrow(x, 2, 0, 1)], 2) for x in slots.values()]
    graph = Graph(tuple(slots.values()), (*results, *updates), tuple(slots), tuple(slots))
    return Module({"step": graph}, {name: torch.zeros(plain.shape) for name in slots})


def test_many_slots_get_their_best_order_in_a_few_passes(monkeypatch):
    passes, arrange = [], layout._arrange
    monkeypatch.setattr(layout, "_arrange", lambda *args: passes.append(1) or arrange(*args))
    module, _ = lay_out(caches(30), {"step": LayoutRequest()})
    assert not any(isinstance(node.op, Permute) for node in module.graph.nodes)
    assert len(passes) <= 3
