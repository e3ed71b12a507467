"""Convolutions and norms."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tosaic import ops
from tosaic.importers.torch.aten.functions import rsqrt
from tosaic.importers.torch.aten.products import matmul
from tosaic.importers.torch.table import builds
from tosaic.importers.torch.training import warn_if_training
from tosaic.importers.torch.values import known, reshaped
from tosaic.ir import Node, constant, current_origin


def each(values: Sequence[int], count: int) -> list[int]:
    """ATen lets one value stand for every spatial axis."""
    return list(values) * (count // len(values))


@builds("convolution _convolution conv1d conv2d conv3d")
def convolution(
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
    groups: int,
    transposed: bool = False,
    output_padding: Sequence[int] = (0,),
    **_: object,
) -> Node:
    count = weight.rank - 2
    x, stride, dilation = ops.with_rank(x, weight.rank), each(stride, count), each(dilation, count)
    if isinstance(padding, str):
        reaches = [(n - 1) * rate for n, rate in zip(weight.shape[2:], dilation, strict=True)]
        edges = [(n // 2, n - n // 2) if padding == "same" else (0, 0) for n in reaches]
    else:
        edges = [(n, n) for n in each(padding, count)]
    if weight.value is None and not transposed:
        y = _correlation(x, weight, stride, edges, dilation, groups)
        return _affine(y, None, bias, trailing=count)
    kernel, offset = known(weight, "weight"), bias.value if bias else None
    if transposed:
        crop, extra = [n for n, _ in edges], each(output_padding, count)
        scale = ops.given_scales(weight, 1)
        scale = None if scale is None else scale.repeat(groups)
        y = ops.transposed_convolution(
            x, kernel, offset, stride, crop, extra, dilation, groups, scale
        )
    else:
        y = ops.convolution(
            x, kernel, offset, stride, edges, dilation, groups, ops.given_scales(weight)
        )
    return _affine(y, None, bias if offset is None else None, trailing=count)


def _correlation(
    x: Node,
    weight: Node,
    stride: Sequence[int],
    edges: Sequence[tuple[int, int]],
    dilation: Sequence[int],
    groups: int,
) -> Node:
    """With weights that the model computes, every window is written out for a matrix product."""
    batch, counts = x.shape[0], []
    for i, taps in enumerate(weight.shape[2:]):
        x = ops.pad(x, 2 + i, *edges[i])
        starts = range(0, x.shape[2 + i] - (taps - 1) * dilation[i], stride[i])
        x = ops.take(x, 2 + i, [at + tap * dilation[i] for tap in range(taps) for at in starts])
        counts += [taps, len(starts)]
    x = ops.reshape(x, (-1, *counts))
    x = ops.permute(x, (0, *range(1, x.rank, 2), *range(2, x.rank, 2)))
    kernels = ops.reshape(weight, (groups, weight.shape[0] // groups, -1))
    y = matmul(kernels, ops.reshape(x, (batch, groups, kernels.shape[-1], -1)))
    return ops.reshape(y, (batch, -1, *counts[1::2]))


@builds("conv_transpose1d conv_transpose2d conv_transpose3d")
def transposed_convolution(
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Sequence[int],
    padding: Sequence[int],
    output_padding: Sequence[int],
    groups: int,
    dilation: Sequence[int],
) -> Node:
    return convolution(x, weight, bias, stride, padding, dilation, groups, True, output_padding)


def _spread(x: Node, trailing: int) -> Node:
    return reshaped(x, x.shape + (1,) * trailing)


def _affine(x: Node, gain: Node | None, offset: Node | None, trailing: int = 0) -> Node:
    """A gain and an offset, which `trailing` axes of x follow."""
    x = ops.mul(x, _spread(gain, trailing)) if gain else x
    return ops.add(x, _spread(offset, trailing)) if offset else x


@builds("batch_norm _native_batch_norm_legit_no_training _batch_norm_no_update")
def batch_norm(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    eps: float,
    running_mean: Node | None = None,
    running_var: Node | None = None,
    training: bool = False,
    **_: object,
) -> Node:
    trailing = x.rank - 2
    # A module was only left in training mode, but a direct call asks for the batch's statistics.
    asked = training and "BatchNorm" not in current_origin().module_type
    if asked or running_mean is None or running_var is None:
        return _affine(ops.normalize(x, _all_but_channels(x), eps), weight, bias, trailing)
    warn_if_training(training)
    if any(t and t.value is None for t in (running_mean, running_var, weight, bias)):
        centred = ops.sub(x, _spread(running_mean, trailing))
        x = _affine(centred, rsqrt(ops.add(running_var, eps)), None, trailing)
        return _affine(x, weight, bias, trailing)
    gain = _value(weight, 1) * torch.rsqrt(_value(running_var, 1) + eps)
    offset = _value(bias, 0) - _value(running_mean, 0) * gain
    return _affine(x, constant(gain), constant(offset), trailing)


@builds("native_batch_norm _native_batch_norm_legit.no_stats")
def batch_norm_with_statistics(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    eps: float,
    training: bool,
    running_mean: Node | None = None,
    running_var: Node | None = None,
    **_: object,
) -> list[Node]:
    y = batch_norm(x, weight, bias, eps, running_mean, running_var, training)
    return [y, *_statistics(x, _all_but_channels(x), eps)]


def _all_but_channels(x: Node) -> list[int]:
    return [0, *range(2, x.rank)]


def _statistics(x: Node, axes: Sequence[int], eps: float) -> list[Node]:
    return [ops.mean(x, axes), rsqrt(ops.add(ops.variance(x, axes), eps))]


def _value(x: Node | None, default: float) -> Tensor:
    return known(x, "statistic").double() if x else torch.tensor(default)


@builds("instance_norm")
def instance_norm(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    running_mean: Node | None,
    running_var: Node | None,
    use_input_stats: bool,
    eps: float,
    **_: object,
) -> Node:
    if running_mean is not None and not use_input_stats:
        return batch_norm(x, weight, bias, eps, running_mean, running_var)
    return _affine(ops.normalize(x, range(2, x.rank), eps), weight, bias, x.rank - 2)


@builds("group_norm")
def group_norm(
    x: Node, num_groups: int, weight: Node | None, bias: Node | None, eps: float
) -> Node:
    groups = ops.reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, -1))
    return _affine(
        ops.reshape(ops.normalize(groups, [2, 3], eps), x.shape), weight, bias, x.rank - 2
    )


@builds("native_group_norm")
def group_norm_with_statistics(
    x: Node, weight: Node | None, bias: Node | None, group: int, eps: float, **_: object
) -> list[Node]:
    groups = ops.reshape(x, (x.shape[0], group, -1))
    return [group_norm(x, group, weight, bias, eps), *_statistics(groups, [2], eps)]


@builds("layer_norm")
def layer_norm(
    x: Node, normalized_shape: Sequence[int], weight: Node | None, bias: Node | None, eps: float
) -> Node:
    return _affine(ops.normalize(x, range(-len(normalized_shape), 0), eps), weight, bias)


@builds("native_layer_norm")
def layer_norm_with_statistics(
    x: Node, normalized_shape: Sequence[int], weight: Node | None, bias: Node | None, eps: float
) -> list[Node]:
    y = layer_norm(x, normalized_shape, weight, bias, eps)
    return [y, *_statistics(x, range(-len(normalized_shape), 0), eps)]


@builds("rms_norm")
def rms_norm(
    x: Node, normalized_shape: Sequence[int], weight: Node | None, eps: float | None
) -> Node:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    axes = range(-len(normalized_shape), 0)
    return _affine(ops.normalize(x, axes, eps, centred=False), weight, None)
