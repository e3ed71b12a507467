"""The boundary between the model's tensors and the graph's."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tosaic.driver.options import Options
from tosaic.driver.samples import samples_and_resets
from tosaic.driver.stated import Statements
from tosaic.importers.torch import Imported, Tensorlike
from tosaic.ir import DType, Graph, Node, inverse
from tosaic.passes import Arranged, optimize
from tosaic.program import Port, Signature, State, describe_structure


@dataclass(frozen=True)
class Boundary:
    imported: Imported
    arranged: Arranged
    stated: Statements

    @staticmethod
    def around(imported: Imported, options: Options) -> "Boundary":
        """Optimises the model behind the ports that the user asks for."""
        stated = Statements.about(imported, options.ports, options.target)
        arranged = optimize(
            stated.pinned(imported.graph, options.precision == "int16"),
            options.target,
            options.layout == "channels_last",
            len(imported.state),
            {i: feed.permutation for i, feed in stated.feeds.items()},
        )
        return Boundary(imported, arranged, stated)

    def samples(self, calibration: Iterable[Any] | None) -> Iterator[list[Tensor]]:
        """The graph's inputs. Only the first sample of a recording comes with its state."""
        inputs, continues = self.imported.inputs, False
        for sample in samples_and_resets(calibration, inputs, self.stated.feeds.values()):
            if sample is not None:
                yield self.enter(sample)[: len(inputs) if continues else None]
            continues = sample is not None

    def stored(self, typed: Graph) -> Graph:
        """The graph that is ready to lower, from the one that the quantiser gives."""
        return self.stated.stored(typed, len(self.imported.state))

    def enter(self, sample: Sequence[Tensor]) -> list[Tensor]:
        """The arranged graph's inputs for one call of the model, from its initial state."""
        values = [*sample, *(initial for _, initial in self.imported.state)]
        for i, feed in self.stated.feeds.items():
            values[i] = feed.levels(values[i]) - self.stated.zero_level(i)
        ports = zip(values, self.arranged.graph.inputs, self.arranged.inputs, strict=True)
        return [
            x.permute(order).reshape(node.shape).to(node.dtype.storage).contiguous()
            for x, node, order in ports
        ]

    def restore(self, values: Sequence[Tensor]) -> list[Tensor]:
        """Undoes `enter`, and keeps the state."""
        ports = zip(values, self.imported.graph.inputs, self.arranged.inputs, strict=True)
        restored = [_in_model_order(x, node, order) for x, node, order in ports]
        for i, feed in self.stated.feeds.items():
            normalized = feed.normalized(restored[i] + self.stated.zero_level(i))
            restored[i] = normalized.to(self.imported.graph.inputs[i].dtype.storage)
        return restored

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
        inputs = list(_ports(imported.inputs, lowered.inputs, arranged.inputs))
        for i, feed in self.stated.feeds.items():
            inputs[i] = replace(inputs[i], scale=None, zero_point=None, camera=feed.camera)
        return Signature(
            tuple(inputs),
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


def _quantisation(node: Node, dtype: torch.dtype) -> tuple[float | None, int | None]:
    if node.dtype is DType.FLOAT32 or not dtype.is_floating_point:
        return None, None
    return node.type.scale, node.type.zero_point
