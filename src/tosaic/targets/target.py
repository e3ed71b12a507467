"""What every target has. What a target does is its back end's."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Target:
    name: str
    floating: bool = False
    """Whether the graph computes in float32, rather than in quantised integers."""

    has_estimates: ClassVar[bool] = False
    """Whether its cycles and memory are known, so that it can be given budgets."""

    def __str__(self) -> str:
        return self.name

    @property
    def executorch_backend(self) -> str | None:
        """The name of the stock ExecuTorch backend that runs its programs."""
        return "VgfBackend" if self.name == "vgf" else None
