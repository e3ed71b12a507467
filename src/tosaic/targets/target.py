"""What every target has."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    floating: bool = False
    """Whether the graph computes in float32, rather than in quantised integers."""
    family: str | None = None
    """The NPU's family: "u55", "u65" or "u85". None for plain TOSA and for VGF."""

    def __str__(self) -> str:
        return self.name
