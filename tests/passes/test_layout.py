"""The order of the axes in ports and state."""

import torch

import tosaic
from tosaic.ir import DType, Graph, Input, Module, TensorType
from tosaic.ops import MatMul, Permute, concat, narrow, permute, reshape
from tosaic.passes import LayoutRequest, lay_out, layout, legalize
from tosaic.targets.backends import backend_for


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


def test_state_that_is_written_once_is_kept_as_its_reader_needs_it():
    """As the keys of cross-attention are: the writer pays for the permute, not each step."""
    shape = (1, 4, 50, 8)
    rows, keys, query = (
        Input(name, TensorType(shape, DType.FLOAT32))()
        for name, shape in [("rows", (1, 50, 4, 8)), ("keys", shape), ("query", (4, 1, 8))]
    )
    scores = MatMul()(query, permute(reshape(keys, shape[1:]), (0, 2, 1)))
    functions = {
        "write": Graph((rows,), (permute(rows, (0, 2, 1, 3)),), (), ("keys",)),
        "read": Graph((query, keys), (scores,), ("keys",), ()),
    }
    target = backend_for(tosaic.EthosU("ethos-u85-256")).legalization
    requests = dict.fromkeys(functions, LayoutRequest())
    module, _ = lay_out(Module(functions, {"keys": torch.zeros(shape)}), requests, target.permuting)
    read = legalize(module, target).functions["read"]
    assert not any(isinstance(node.op, Permute) for node in read.nodes)
