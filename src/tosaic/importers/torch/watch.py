"""Watches a model's calls while it is traced, and adapts those that export handles badly.

Export does not record `.data`, so reading it becomes `detach` and assigning to it a write.

To learn a recurrent layer's shapes, export would trace every step of it, and then discard them. So
it meets a twin operator that only states the shapes, and the real one is put back afterwards.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from tosaic.importers import limits


def _shapes(x: Tensor, hx: Tensor | Sequence[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    *_, bidirectional, batch_first = rest
    states, time = [hx] if isinstance(hx, Tensor) else hx, int(batch_first)
    width = states[0].shape[2] * (1 + bidirectional)
    y = x.new_empty(x.shape[time], x.shape[1 - time], width).transpose(0, time)
    return y, *(state.new_empty(state.shape) for state in states)


def _twin(name: str) -> Any:
    schema = str(getattr(torch.ops.aten, name).input._schema)
    torch.library.define(f"tosaic::{name}", schema[schema.index("(") :])
    torch.library.impl(f"tosaic::{name}", "default", _shapes)
    return getattr(torch.ops.tosaic, name).default


_TWINS = {getattr(torch, name): _twin(name) for name in ("gru", "lstm", "rnn_relu", "rnn_tanh")}
_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]


def overwrite(old: Tensor, new: Tensor) -> None:
    """A write that autograd neither forbids nor follows."""
    (old.detach() if old.requires_grad else old).copy_(new.detach() if new.requires_grad else new)


class Watch(TorchFunctionMode):
    """Entered inside `forward`, it sees the model's calls before export does."""

    calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # A branch of torch.cond may have no side effect.
            return func(*args, **kwargs or {})
        if func == _GET_DATA:
            func = Tensor.detach
        elif func is torch._shape_as_tensor:
            func, args = torch.tensor, (list(args[0].shape),)
        elif func == _SET_DATA and (args[0].shape, args[0].dtype) == (args[1].shape, args[1].dtype):
            func = overwrite
        # The overloads for packed sequences have their weights one place later.
        if func in _TWINS and not kwargs and isinstance(args[3], bool):
            func = _TWINS[func]
        result = func(*args, **kwargs or {})
        self.calls += isinstance(result, Tensor)
        limits.check_operators(self.calls)
        return result


def restore_twins(module: fx.GraphModule) -> None:
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            calls = [x for x in part.graph.nodes if x.target in _TWINS.values()]
            for call in calls:
                call.target = getattr(torch.ops.aten, call.target._opname).input
            if calls:
                part.recompile()
