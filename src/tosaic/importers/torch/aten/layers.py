"""Convolutions and norms."""

from collections.abc import Sequence
from functools import partial

import torch

from tosaic import ops
from tosaic.importers.torch.table import builds, define
from tosaic.importers.torch.training import warn_if_training
from tosaic.ir import Node, current_origin
from tosaic.ops.composites import normalization
from tosaic.ops.composites.convolution import convolution, transposed_convolution
from tosaic.ops.composites.normalization import affine, statistics


def each(values: Sequence[int], count: int) -> list[int]:
    """ATen lets one value stand for every spatial axis."""
    return list(values) * (count // len(values))


@builds("convolution _convolution conv1d conv2d conv3d")
def _convolution(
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
    if not transposed:
        return convolution(x, weight, bias, stride, edges, dilation, groups)
    crop, extra = [n for n, _ in edges], each(output_padding, count)
    return transposed_convolution(x, weight, bias, stride, crop, extra, dilation, groups)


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
        return affine(ops.normalize(x, _all_but_channels(x), eps), weight, bias, trailing)
    warn_if_training(training)
    return normalization.batch_norm(x, running_mean, running_var, weight, bias, eps)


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
    return [y, *statistics(x, _all_but_channels(x), eps)]


def _all_but_channels(x: Node) -> list[int]:
    return [0, *range(2, x.rank)]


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
    return normalization.instance_norm(x, weight, bias, eps)


@builds("native_group_norm")
def group_norm_with_statistics(
    x: Node, weight: Node | None, bias: Node | None, group: int, eps: float, **_: object
) -> list[Node]:
    groups = ops.reshape(x, (x.shape[0], group, -1))
    return [normalization.group_norm(x, group, weight, bias, eps), *statistics(groups, [2], eps)]


@builds("layer_norm")
def layer_norm(
    x: Node, normalized_shape: Sequence[int], weight: Node | None, bias: Node | None, eps: float
) -> Node:
    return normalization.layer_norm(x, range(-len(normalized_shape), 0), weight, bias, eps)


@builds("native_layer_norm")
def layer_norm_with_statistics(
    x: Node, normalized_shape: Sequence[int], weight: Node | None, bias: Node | None, eps: float
) -> list[Node]:
    y = layer_norm(x, normalized_shape, weight, bias, eps)
    return [y, *statistics(x, range(-len(normalized_shape), 0), eps)]


@builds("rms_norm")
def rms_norm(
    x: Node, normalized_shape: Sequence[int], weight: Node | None, eps: float | None
) -> Node:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return normalization.rms_norm(x, range(-len(normalized_shape), 0), weight, eps)


define({
    "conv_transpose1d conv_transpose2d conv_transpose3d": partial(_convolution, transposed=True),
    "group_norm": lambda x, num_groups, weight, bias, eps: (
        normalization.group_norm(x, num_groups, weight, bias, eps)
    ),
})  # fmt: skip
