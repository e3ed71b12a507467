"""The boundary between the model's tensors and the graph's."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tosaic.frontend import Imported, Tensorlike
from tosaic.ir import DType, Graph, Node, inverse
from tosaic.passes import Arranged
from tosaic.program import Port, Signature, State, describe_structure


@dataclass(frozen=True)
class Boundary:
    imported: Imported
    arranged: Arranged

    def enter(self, sample: Sequence[Tensor]) -> list[Tensor]:
        """The arranged graph's inputs for one call of the model, from its initial state."""
        values = [*sample, *(initial for _, initial in self.imported.state)]
        ports = zip(values, self.arranged.graph.inputs, self.arranged.inputs, strict=True)
        return [
            x.permute(order).reshape(node.shape).to(node.dtype.storage).contiguous()
            for x, node, order in ports
        ]

    def restore(self, values: Sequence[Tensor]) -> list[Tensor]:
        """Undoes `enter`, and keeps the state."""
        ports = zip(values, self.imported.graph.inputs, self.arranged.inputs, strict=True)
        return [_in_model_order(x, node, order) for x, node, order in ports]

    def leave(self, values: Sequence[Tensor]) -> list[Tensor]:
        ports = zip(values, self.imported.graph.outputs, self.arranged.outputs, strict=True)
        return [_in_model_order(y, node, order) for y, node, order in ports]

    def signature(self, lowered: Graph) -> Signature:
        imported, arranged = self.imported, self.arranged
        stateful = zip(
            imported.state,
            lowered.inputs[len(imported.inputs) :],
            arranged.inputs[len(imported.inputs) :],
            strict=True,
        )
        return Signature(
            _ports(imported.inputs, lowered.inputs, arranged.inputs),
            _ports(imported.outputs, lowered.outputs, arranged.outputs),
            tuple(
                State(
                    name,
                    tuple(initial.shape),
                    node.shape,
                    str(node.dtype),
                    *_quantisation(node, initial.dtype),
                    node.type.encode(initial.permute(order).reshape(node.shape)),
                )
                for (name, initial), node, order in stateful
            ),
            describe_structure(imported.out_spec, imported.literals),
        )


def _in_model_order(x: Tensor, node: Node, order: Sequence[int]) -> Tensor:
    return x.reshape([node.shape[axis] for axis in order]).permute(inverse(order))


def _ports(
    tensors: Sequence[Tensorlike], nodes: Sequence[Node], orders: Sequence[tuple[int, ...]]
) -> tuple[Port, ...]:
    return tuple(
        Port(
            tensor.name,
            index,
            tensor.shape,
            order,
            node.shape,
            str(node.dtype),
            *_quantisation(node, tensor.torch_dtype),
            str(tensor.torch_dtype).removeprefix("torch."),
        )
        for index, (tensor, node, order) in enumerate(zip(tensors, nodes, orders, strict=False))
    )


def _quantisation(node: Node, dtype: torch.dtype) -> tuple[float, int] | tuple[None, None]:
    if node.dtype is DType.FLOAT32 or not dtype.is_floating_point:
        return None, None
    return node.type.scale, node.type.zero_point
