"""How close a TOSA graph comes to the model as it was imported: before any rewrite."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tosaic.driver.ports import Boundary
from tosaic.ir import Graph, evaluate


class Reference:
    """The float model's results for some samples."""

    def __init__(self, boundary: Boundary, samples: Sequence[Sequence[Tensor]]) -> None:
        self._boundary, self._samples = boundary, samples
        self._names = [y.name for y in boundary.imported.outputs]
        graph = boundary.imported.graph
        self._expected = [evaluate(graph, boundary.restore(sample)) for sample in samples]

    def energies(self, lowered: Graph) -> tuple[Tensor, Tensor]:
        """The signal and the noise, each as [sample, output]."""
        signal, noise = torch.zeros(2, len(self._samples), len(self._names), dtype=torch.float64)
        for i, (sample, expected) in enumerate(zip(self._samples, self._expected, strict=True)):
            stored = [port.type.encode(x) for port, x in zip(lowered.inputs, sample, strict=True)]
            results = zip(lowered.outputs, evaluate(lowered, stored), strict=True)
            actual = self._boundary.leave([port.type.decode(y) for port, y in results])
            for j in range(len(self._names)):
                signal[i, j] = expected[j].double().square().sum()
                noise[i, j] = (expected[j].double() - actual[j].double()).square().nansum()
        return signal, noise

    def sqnr_db(self, lowered: Graph) -> dict[str, float]:
        signal, noise = self.energies(lowered)
        ratios = decibels(signal.sum(0), noise.sum(0)).tolist()
        return dict(zip(self._names, ratios, strict=True)) if self._samples else {}


def decibels(signal: Tensor, noise: Tensor) -> Tensor:
    return 10 * ((signal + 1e-30) / noise).log10()
