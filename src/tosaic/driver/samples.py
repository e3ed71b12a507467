"""Calibration data as users have it, as a stream of samples in the model's own shapes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from tosaic.errors import InvalidInput
from tosaic.importers.torch import Tensorlike
from tosaic.ports.camera import Feed
from tosaic.progress import track

SEEN_SAMPLES = "tosaic_samples"
"""The key under which a graph module's `meta` holds inputs that tosaic's PT2E quantizer saw."""
_GIVE_SAMPLES = (
    "give 16 or more real inputs: calibration=[x1, x2, ...], a DataLoader, or --calibration FILE"
)


def samples(
    calibration: Iterable[Any] | None, inputs: Sequence[Tensorlike], feeds: Iterable[Feed] = ()
) -> Iterator[list[Tensor]]:
    return (x for x in samples_and_resets(calibration, inputs, feeds) if x is not None)


def samples_and_resets(
    calibration: Iterable[Any] | None, inputs: Sequence[Tensorlike], feeds: Iterable[Feed] = ()
) -> Iterator[list[Tensor] | None]:
    """Batches of any size are cut or joined to the model's; labels after the inputs are ignored.

    None stands between two recordings, for a model that keeps state.
    """
    if not inputs:
        yield []
        return
    iterable = hasattr(calibration, "__iter__") or hasattr(calibration, "__getitem__")
    if calibration is None or isinstance(calibration, str) or not iterable:
        raise InvalidInput("an integer target needs calibration data", _GIVE_SAMPLES)
    cameras = {feed.name: feed for feed in feeds}
    waiting: list[Tensor] = []
    whole = 0
    for number, item in enumerate(track(calibration, "Calibrating"), 1):
        if item is None:
            yield None
            continue
        given = [
            _checked(x, slot, number, cameras.get(slot.name))
            for x, slot in zip(_picked(item, inputs, number), inputs, strict=True)
        ]
        if all(x.shape == slot.shape for x, slot in zip(given, inputs, strict=True)):
            whole += 1
            yield given
            continue
        pairs = zip(given, inputs, strict=True)
        if len({Fraction(len(x), s.shape[0]) if s.shape else 1 for x, s in pairs}) > 1:
            raise InvalidInput(
                f"the tensors of calibration sample {number} have different batch sizes",
                "give each sample the shapes of the example inputs",
            )
        waiting = list(map(torch.cat, zip(waiting, given, strict=True))) if waiting else given
        while len(waiting[0]) >= inputs[0].shape[0]:
            whole += 1
            yield [x[: slot.shape[0]] for x, slot in zip(waiting, inputs, strict=True)]
            waiting = [x[slot.shape[0] :] for x, slot in zip(waiting, inputs, strict=True)]
    if waiting and len(waiting[0]):  # Repeats fill the last batch.
        yield [x[torch.arange(s.shape[0]) % len(x)] for x, s in zip(waiting, inputs, strict=True)]
    elif not whole:
        raise InvalidInput("the calibration data is empty", _GIVE_SAMPLES)


def seen_samples(model: object) -> Iterable[Any] | None:
    module = getattr(model, "graph_module", model)
    return (module.meta.get(SEEN_SAMPLES) or None) if isinstance(module, GraphModule) else None


def _picked(item: Any, inputs: Sequence[Tensorlike], number: int) -> list[Any]:
    while isinstance(item, tuple | list) and len(item) == 1:
        item = item[0]
    if isinstance(item, Mapping):
        named = [
            next((v for k, v in item.items() if f"_{slot.name}".endswith(f"_{k}".lower())), None)
            if slot.name not in item
            else item[slot.name]
            for slot in inputs
        ]
        item = named if all(x is not None for x in named) else dict(item)
    leaves = [x for x in tree_leaves(item) if isinstance(x, Tensor | np.ndarray | np.generic)]
    if len(leaves) < len(inputs):
        raise InvalidInput(
            f"calibration sample {number} has {len(leaves)} of the {len(inputs)} input tensors",
            f"make each sample a tuple of {', '.join(slot.name for slot in inputs)}",
        )
    return leaves[: len(inputs)]


def _checked(value: Any, slot: Tensorlike, number: int, feed: Feed | None) -> Tensor:
    x = value.detach().cpu() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    x = feed.for_model(x) if feed else x
    where = f"{slot.name} in calibration sample {number}"
    if slot.shape and x.shape == slot.shape[1:]:
        x = x[None]
    if x.dim() != len(slot.shape) or x.shape[1:] != slot.shape[1:]:
        raise InvalidInput(
            f"{where} has shape {list(x.shape)}, and the model takes {list(slot.shape)}",
            "give each sample the shapes of the example inputs",
        )
    if not x.float().isfinite().all():
        raise InvalidInput(f"{where} holds NaN or infinity", "drop that sample, or mend its values")
    return x
