"""The float meaning of a convolution, and its gradients."""

from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tosaic.ops.window import Window


def correlate(x: Tensor, weight: Tensor, bias: Tensor, window: Window, depthwise: bool) -> Tensor:
    """For x[N, H, W, C] and weight[O, H, W, I]."""
    result: Tensor = _Correlation.apply(x, weight, bias, window, depthwise)  # type: ignore[no-untyped-call]
    return result


class _Correlation(torch.autograd.Function):
    """With channels last and a stride, PyTorch's gradients can be wrong and corrupt the heap."""

    @staticmethod
    def forward(
        saved: Any, x: Tensor, weight: Tensor, bias: Tensor, window: Window, depthwise: bool
    ) -> Tensor:
        saved.save_for_backward(x, weight)
        saved.window, saved.depthwise = window, depthwise
        top, bottom, left, right = window.pad
        image, padding = x.permute(0, 3, 1, 2), (top, left)
        if (top, left) != (bottom, right):
            image, padding = F.pad(image, (left, right, top, bottom)), (0, 0)
        groups = weight.shape[0] if depthwise else 1
        kernel = weight.permute(0, 3, 1, 2)
        result = F.conv2d(image, kernel, bias, window.stride, padding, window.dilation, groups)
        return result.permute(0, 2, 3, 1)

    @staticmethod
    def backward(saved: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), window, gradient = saved.saved_tensors, saved.window, gradients[0].contiguous()
        top, bottom, left, right = window.pad
        image, rows = F.pad(x, (0, 0, left, right, top, bottom)), gradient.flatten(0, 2)
        image_gradient, weight_gradient = torch.zeros_like(image), torch.empty_like(weight)
        for i, j in product(*map(range, weight.shape[1:3])):
            down, across = (
                slice(tap * rate, tap * rate + (count - 1) * stride + 1, stride)
                for tap, rate, count, stride in zip(
                    (i, j), window.dilation, gradient.shape[1:3], window.stride, strict=True
                )
            )
            read = image[:, down, across]
            if saved.depthwise:
                image_gradient[:, down, across].addcmul_(gradient, weight[:, i, j, 0].contiguous())
                weight_gradient[:, i, j, 0] = (gradient * read).flatten(0, 2).sum(0)
            else:
                image_gradient[:, down, across] += gradient @ weight[:, i, j]
                weight_gradient[:, i, j] = rows.T @ read.flatten(0, 2)
        inside = image_gradient[:, top : top + x.shape[1], left : left + x.shape[2]]
        return inside, weight_gradient, rows.sum(0), None, None
