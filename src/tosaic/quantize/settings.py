"""What the user asks of the quantiser."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase

from tosaic.choices import choose
from tosaic.errors import InvalidInput
from tosaic.ir import DType, Graph, Node


@dataclass(frozen=True)
class Settings:
    precision: DType = DType.INT8
    overrides: Mapping[str, str] = field(default_factory=dict)
    """From a module's name, a pattern of names or a class name, to "int8", "int16" or "int4"."""
    layout: str = "contiguous"
    care_db: float = 0.0
    """How much more than usual accuracy is worth. Each 6 dB is about a bit for every weight."""
    spare_sram: bool = False
    """Whether only tensors far smaller than the largest may get 16 bits of their own accord."""
    widen_ports: bool = False
    """Whether inputs and outputs may have 16 bits where that pays."""


def selects(key: str, module: tuple[str, str]) -> bool:
    """Whether an override's key is a module's path or class name, or a pattern for its path."""
    return key in module or fnmatchcase(module[0], key)


def overridden(graph: Graph, overrides: Mapping[str, str]) -> dict[Node, DType]:
    """The precision asked for each node. The innermost module decides, and then the last entry."""
    asked = {
        key: DType[choose("precision", value, ["int8", "int16", "int4"]).upper()]
        for key, value in overrides.items()
    }
    nodes = [node for node in graph.nodes if node.inputs] if asked else []
    matches = {
        module: [key for key in asked if selects(key, module)]
        for module in {module for node in nodes for module in (("", ""), *node.origin.modules)}
    }
    used = {key for keys in matches.values() for key in keys}
    for key in asked:
        if key not in used:
            raise _matches_nothing(key, sorted({name for module in matches for name in module}))
    chosen = {}
    for node in nodes:
        if keys := [key for module in (("", ""), *node.origin.modules) for key in matches[module]]:
            chosen[node] = asked[keys[-1]]
    return chosen


def _matches_nothing(key: str, names: list[str]) -> InvalidInput:
    nearest = " or ".join(get_close_matches(key, names, cutoff=0.5))
    return InvalidInput(
        f"the override {key!r} matches no module that is left once batch norms and the like "
        "have been folded",
        f"did you mean {nearest}?" if nearest else "name a module that the report lists",
    )
