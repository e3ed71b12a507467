"""The float model, called as its compiled program is."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves

from tosaic.compiled import Program
from tosaic.driver.joined_outputs import split_joined_outputs
from tosaic.errors import InvalidInput, Unsupported
from tosaic.importers import Imported
from tosaic.ir import FORWARD, Call, Instance, evaluate


class Reference:
    """Runs the imported graph, which importing has compared with the user's own model.

    If some of the model has no graph, PyTorch runs all of it.
    """

    def __init__(self, imported: Imported, program: Program) -> None:
        if len(program.outputs) > len(imported.interfaces[FORWARD].outputs):
            imported = split_joined_outputs(imported)
        _check_ports(imported, program)
        self._imported, module = imported, imported.module
        self._instance = Instance(module, lambda name, x: evaluate(module.functions[name], x))
        self._exported = None
        try:
            imported.checked()
        except Unsupported:
            if not imported.exported:
                raise
            self._exported = imported.exported
        self.reset()

    def reset(self) -> None:
        self._instance.reset()
        if self._exported:
            self._module = deepcopy(self._exported.module())

    @torch.no_grad()
    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if self._exported:
            leaves, spec = tree_flatten(self._exported.example_inputs)
            given = (x.clone() for x in inputs)
            args, kwargs = spec.unflatten(
                next(given) if isinstance(x, Tensor) else x for x in leaves
            )
            return tensors(self._module(*args, **kwargs))
        nodes = self._imported.module.functions[FORWARD].arguments
        stored = [x.to(node.dtype.storage) for x, node in zip(inputs, nodes, strict=True)]
        outputs = self._imported.interfaces[FORWARD].outputs
        results = zip(self._instance(Call(FORWARD, stored)), outputs, strict=True)
        return [y.to(like.torch_dtype).reshape(like.shape) for y, like in results]


def tensors(result: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


def _check_ports(imported: Imported, program: Program) -> None:
    interface = imported.interfaces[FORWARD]
    for side, own, ports in (
        ("takes", interface.inputs, program.inputs),
        ("gives", interface.outputs, program.outputs),
    ):
        shapes = [list(port.shape) for port in sorted(ports, key=lambda port: port.index)]
        if (expected := [list(x.shape) for x in own]) != shapes:
            raise InvalidInput(
                f"the model {side} {expected}, and the program {shapes}",
                "give the model that the program was compiled from",
            )
