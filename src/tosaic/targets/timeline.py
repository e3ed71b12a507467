"""How busy each of a target's units is, over the estimated cycles of a call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Timeline:
    durations: NDArray[np.float64]
    """The cycles of each interval, in order."""
    lanes: Mapping[str, NDArray[np.float64]]
    """By unit, the share of each interval for which it is busy."""

    @property
    def cycles(self) -> int:
        return round(float(self.durations.sum()))

    def busy(self, lane: str) -> float:
        """The share of all the time. A unit that the target lacks is never busy."""
        return (
            float(np.average(self.lanes[lane], weights=self.durations)) if lane in self.lanes else 0
        )

    @classmethod
    def joined(cls, parts: Sequence["Timeline"]) -> "Timeline":
        lanes = {name: np.concatenate([x.lanes[name] for x in parts]) for name in parts[0].lanes}
        return cls(np.concatenate([x.durations for x in parts]), lanes)

    def binned(self, count: int) -> dict[str, tuple[float, ...]]:
        """Each unit's mean share in so many equal parts of the time, to two places."""
        times = np.concatenate([[0], self.durations.cumsum()])
        edges, lanes = np.linspace(0, times[-1], count + 1), {}
        for name, shares in self.lanes.items():
            busy = np.interp(
                edges, times, np.concatenate([[0], (shares * self.durations).cumsum()])
            )
            lanes[name] = tuple((np.diff(busy) / np.diff(edges)).round(2).tolist())
        return lanes
