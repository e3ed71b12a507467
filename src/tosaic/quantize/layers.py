"""A layer's weights: how much noise each way of rounding them makes, and the recipe for one."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tosaic.ir import DType, Node
from tosaic.ops import Conv
from tosaic.quantize.recipe import Weights, fingerprint
from tosaic.quantize.sensitivity import WeightEffect, along_inputs
from tosaic.quantize.weights import Rows, largest, noise_left, nudges, rounded


class Layer:
    """A convolution, once the gains on its operand and on its result are known."""

    def __init__(
        self,
        conv: Conv,
        uses: list[Node],
        effect: WeightEffect | None,
        gains: dict[Node, Tensor],
        asked: DType | None,
    ) -> None:
        self.conv, self.uses, self._effect = conv, uses, effect
        self._before, self._after = gains.get(uses[0].inputs[0]), gains.get(uses[0])
        before = 1.0 if self._before is None else along_inputs(conv, self._before)
        self._rows = Rows(conv.weight if self._before is None else conv.weight / before)
        self.bits = 4 if asked is DType.INT4 else 8
        self._exact = self._rows.exact is not None and self.bits == 8
        self.full_noise = self.noise(self.bits, None)
        self.is_free = asked is None and self.full_noise > 0
        """Whether the compiler may choose its number of bits."""
        steps = self._rows.steps(self.bits, None) / self._rows.rms
        self.full_rms_steps = steps.nan_to_num(0).square().mean().rsqrt().item()

    def noise(self, bits: int, rms_steps: float | None) -> float:
        effect = self._effect
        if effect is None or self._exact:
            return 0.0
        boosts = torch.ones(()) if self._before is None else self._before.square()
        rows = effect.rows * (boosts if self.conv.depthwise else (effect.columns * boosts).sum())
        steps = self._rows.steps(bits, rms_steps) / (256 if bits == 16 else 1)
        left = noise_left(self.conv.weight.shape[1:3], effect.correlation)
        return (steps.square() @ rows).item() / 12 * left

    def recipe(self, bits: int, rms_steps: float | None) -> Weights:
        gains = () if self._after is None else tuple(round(g, 3) for g in self._after.tolist())
        plan, effect = Weights(fingerprint(self.conv), bits, rms_steps, gains=gains), self._effect
        if effect is None or self._exact:
            return plan
        carry = tuple(round(share, 2) for share in effect.correlation)
        means = tuple(float(f"{mean:.3g}") for mean in effect.input_means.tolist())
        plan = replace(plan, carry=carry, input_means=means)
        if effect.compensation is None or bits == 16:
            return plan
        steps = self._rows.steps(bits, rms_steps).clamp(min=1e-30)
        wanted = self._rows.weight / steps[:, None, None, None]
        compensating = partial(effect.compensation.round, top=largest(bits), gains=self._before)
        plain, better = (rounded(wanted, bits, carry, way) for way in (torch.round, compensating))
        return replace(plan, nudges=nudges(plain, better))
