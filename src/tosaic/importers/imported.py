"""What every importer gives: a module, and how each of its functions is called."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.utils._pytree import TreeSpec

from tosaic.ir import Module, Shape


@dataclass(frozen=True)
class Tensorlike:
    name: str
    shape: Shape
    torch_dtype: torch.dtype


@dataclass(frozen=True)
class Interface:
    """A function's arguments and results, as the user's framework has them."""

    inputs: tuple[Tensorlike, ...]
    outputs: tuple[Tensorlike, ...]
    out_spec: TreeSpec
    literals: Mapping[int, object]
    """The results that are not tensors, by position among all the leaves of `out_spec`."""


@dataclass(frozen=True)
class Imported:
    module: Module
    interfaces: Mapping[str, Interface]
