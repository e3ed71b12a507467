"""The integer types that tosaic deploys, in torchao's terms."""

from dataclasses import dataclass

import torch
from torch import Tensor, fx
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantizer import DerivedQuantizationSpec, QuantizationSpec

_LEAST_SCALE = 2**-24
"""torchao's default is too coarse for 16 bits."""


@dataclass(frozen=True)
class Scheme:
    """How one layer is quantised."""

    precision: str = "int8"
    qat: bool = False
    per_channel: bool = True

    @property
    def activation(self) -> QuantizationSpec:
        if self.precision == "int16":
            dtype, qscheme, observer = torch.int16, torch.per_tensor_symmetric, pt2e.MinMaxObserver
        else:
            dtype, qscheme, observer = torch.int8, torch.per_tensor_affine, pt2e.HistogramObserver
        observer = pt2e.MovingAverageMinMaxObserver if self.qat else observer
        limits = torch.iinfo(dtype)
        return QuantizationSpec(dtype, self._maker(observer), limits.min, limits.max, qscheme)

    def weight(self, axis: int) -> QuantizationSpec:
        """The observers forget, since weights that are trained may shrink."""
        top = 7 if self.precision == "int4" else 127
        if not self.per_channel:
            maker = self._maker(pt2e.MovingAverageMinMaxObserver, averaging_constant=1)
            return QuantizationSpec(torch.int8, maker, -top, top, torch.per_tensor_symmetric)
        observer = pt2e.MovingAveragePerChannelMinMaxObserver
        maker = self._maker(observer, averaging_constant=1, ch_axis=axis)
        return QuantizationSpec(torch.int8, maker, -top, top, torch.per_channel_symmetric, axis)

    def bias(self, layer: fx.Node, x: fx.Node, weight: fx.Node) -> DerivedQuantizationSpec:
        """A bias is added in the accumulator, and so has its scale."""
        limits = torch.iinfo(torch.int32)
        return DerivedQuantizationSpec(
            [(x, layer), (weight, layer)],
            _accumulator_scale,
            torch.int32,
            limits.min,
            limits.max,
            torch.per_channel_symmetric if self.per_channel else torch.per_tensor_symmetric,
            0 if self.per_channel else None,
        )

    def _maker(self, observer: type[pt2e.ObserverBase], **options: object) -> object:
        if self.qat:
            return pt2e.FakeQuantize.with_args(observer=observer, eps=_LEAST_SCALE, **options)
        return observer.with_args(eps=_LEAST_SCALE, **options)


def _accumulator_scale(observers: list[pt2e.ObserverOrFakeQuantize]) -> tuple[Tensor, Tensor]:
    (x_scale, _), (weight_scale, _) = (observer.calculate_qparams() for observer in observers)
    scale = (x_scale * weight_scale).float()
    return scale, torch.zeros_like(scale, dtype=torch.int32)
