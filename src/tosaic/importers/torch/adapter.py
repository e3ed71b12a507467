"""The copy of a model that is exported in its place, adapted to what `torch.export` accepts."""

import copy
import inspect
import warnings
from collections import OrderedDict
from functools import partial, wraps
from types import MethodType, NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tosaic.errors import TosaicWarning
from tosaic.importers.torch import records
from tosaic.importers.torch.watch import Watch

_CONTAINERS = (nn.Module, dict, list, set, tuple, MethodType, partial)
_RESULTS = (Tensor, NoneType, int, float, str, torch.SymInt, torch.SymFloat, torch.SymBool)
_CAUSAL_HINTS = {nn.TransformerEncoder: "is_causal", nn.TransformerDecoder: "tgt_is_causal"}


def copied(model: nn.Module) -> nn.Module:
    """A copy of the module tree in evaluation mode, which shares every tensor with the model."""
    attributes = [x for module in model.modules() for x in vars(module).values()]
    shared = [x for x in pytree.tree_leaves(attributes) if not isinstance(x, _CONTAINERS)]
    twin = copy.deepcopy(model, {id(x): x for x in shared})
    for module in twin.modules():
        module.training = False  # An overridden train() might write to the shared weights.
    return twin


def entering_at(model: nn.Module, method: str) -> nn.Module:
    """A module with the same contents under the same paths, whose `forward` is that method."""
    entry = copy.copy(model)
    entry._forward_hooks, entry._forward_pre_hooks = OrderedDict(), OrderedDict()
    entry.forward = getattr(model, method)
    return entry


class ExportAdapter:
    """Adapts a model, which must be our own, and notes what its program will lose."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self._forward = model, model.forward
        self._dropped: set[str] = set()
        self._reassigned: set[str] = set()
        self._attributes = {
            f"{path}.{name}".lstrip("."): (module, name)
            for path, module in model.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, Tensor)
        }
        model.register_forward_pre_hook(lambda _, inputs: records.closed(inputs), prepend=True)
        model.register_forward_hook(lambda _, __, results: self._plain(records.opened(results)))
        model.forward = wraps(self._forward)(lambda *args, **kwargs: self._watched(args, kwargs))
        for module in model.modules():
            if type(module) in _CAUSAL_HINTS:
                module.register_forward_pre_hook(_take_masks_as_given, with_kwargs=True)

    def warn_of_losses(self, exported: ExportedProgram) -> None:
        placeholders = exported.graph.find_nodes(op="placeholder")
        specs = zip(exported.graph_signature.input_specs, placeholders, strict=True)
        read = {spec.target for spec, placeholder in specs if placeholder.users}
        losses = [
            f"the model's {kind} result is not a tensor or a container that PyTorch knows, and is "
            "left out; to keep the tensors in it, return them in a tuple, a dict or a dataclass"
            for kind in sorted(self._dropped)
        ] + [
            f"forward() replaces {name}, but every call of the program starts from its present "
            "value; to carry it from one call to the next, declare it with register_buffer"
            for name in sorted(self._reassigned & read)
        ]
        for loss in losses:
            warnings.warn(loss, TosaicWarning, stacklevel=1)

    def _watched(self, args: Any, kwargs: Any) -> Any:
        before = {path: getattr(*place) for path, place in self._attributes.items()}
        with Watch():
            results = self._forward(*args, **kwargs)
        after = {path: getattr(*place, None) for path, place in self._attributes.items()}
        self._reassigned |= {path for path in before if before[path] is not after[path]}
        return results

    def _plain(self, results: Any) -> Any:
        """The results, with None for each opaque object, such as a language model's cache."""

        def is_opaque(x: object) -> bool:
            return not isinstance(x, _RESULTS)

        opaque = {type(x).__name__ for x in pytree.tree_leaves(results) if is_opaque(x)}
        self._dropped |= opaque
        return pytree.tree_map_only(is_opaque, lambda _: None, results) if opaque else results


def _take_masks_as_given(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Without a hint these modules test whether a mask is causal, which export cannot trace."""
    call = inspect.signature(module.forward).bind(*args, **kwargs)
    hint = _CAUSAL_HINTS[type(module)]
    call.arguments[hint] = bool(call.arguments.get(hint))
    return call.args, call.kwargs
