"""Matrix products and attention."""

import math

import torch

from tosaic import ops
from tosaic.importers.torch import limits
from tosaic.importers.torch.aten.arithmetic import times
from tosaic.importers.torch.table import builds, define
from tosaic.importers.torch.training import warn_if_training
from tosaic.importers.torch.values import reshaped
from tosaic.ir import DType, Node, TensorType, constant


@builds("matmul")
def matmul(x: Node, other: Node, out: TensorType | None = None) -> Node:
    if out and not x.size:
        return constant(torch.zeros(out.shape), out.dtype)
    y = reshaped(other, (other.size, 1)) if other.rank == 1 else other
    rank = max(x.rank, y.rank)
    x, y = (reshaped(t, (1,) * (rank - t.rank) + t.shape) for t in (x, y))
    if x.dtype is DType.FLOAT32:
        return ops.matmul(x, y)
    # Integers must stay exact, so every product is written out.
    x, y = ops.reshape(x, (*x.shape, 1)), ops.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:]))
    limits.check_working((products := ops.mul(x, y)).size)
    return ops.reshape(ops.total(products, [-2]), (*products.shape[:-2], -1))


@builds("linear")
def linear(x: Node, weight: Node, bias: Node | None) -> Node:
    weight = reshaped(weight, (-1, x.shape[-1]))
    if weight.value is None or x.dtype is not DType.FLOAT32:
        y = matmul(x, ops.permute(weight, (1, 0)))
    elif bias is not None and bias.value is not None and bias.shape == weight.shape[:1]:
        return ops.linear(x, weight.value, bias.value.float(), ops.given_scales(weight))
    else:
        y = ops.linear(x, weight.value, None, ops.given_scales(weight))
    return y if bias is None else ops.add(y, bias)


def _plus(x: Node, product: Node, beta: float, alpha: float) -> Node:
    return ops.add(times(product, alpha), times(x, beta)) if beta else times(product, alpha)


@builds("scaled_dot_product_attention")
def attention(
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Node:
    warn_if_training(dropout_p)
    if is_causal:
        attn_mask = constant(torch.ones(query.shape[-2], key.shape[-2]).tril(), DType.BOOL)
    scores = _by_heads(query, ops.move_axis(key, -1, -2), enable_gqa)
    scores = ops.mul(scores, query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None and attn_mask.dtype is DType.BOOL:
        scores = ops.where(attn_mask, scores, -math.inf)
    elif attn_mask is not None:
        scores = ops.add(scores, attn_mask)
    result = _by_heads(ops.Softmax(scores.rank - 1)(scores), value, enable_gqa)
    # A query that may see no key at all gives zeros.
    visible = None if is_causal or attn_mask is None else _visible(attn_mask)
    if visible is None or (visible.value is not None and visible.value.any(-1).all()):
        return result
    return ops.where(ops.largest(visible, [-1]), result, 0)


def _visible(mask: Node, depth: int = 8) -> Node | None:
    """Where a mask is true or is not −inf; None if nothing shows that it hides anything."""
    if mask.dtype is DType.BOOL:
        return mask
    if mask.value is not None:
        return constant(shown, DType.BOOL) if not (shown := mask.value > -math.inf).all() else None
    if not depth or not isinstance(mask.op, ops.Add | ops.Where | ops.Reshape | ops.Take):
        return None
    choice = mask.inputs[:1] if isinstance(mask.op, ops.Where) else ()
    parts = [_visible(x, depth - 1) for x in mask.inputs[len(choice) :]]
    if not any(parts):
        return None
    combine = ops.minimum if isinstance(mask.op, ops.Add) else mask.op
    everywhere = ops.with_rank(constant(True, DType.BOOL), mask.rank)
    return ops.expand(combine(*choice, *(part or everywhere for part in parts)), mask.shape)


@builds("bilinear")
def bilinear(x: Node, input2: Node, weight: Node, bias: Node | None) -> Node:
    left, right = ops.reshape(x, (*x.shape, 1)), ops.reshape(input2, (*x.shape[:-1], 1, -1))
    pairs = ops.reshape(ops.mul(left, right), (*x.shape[:-1], -1))
    return linear(pairs, reshaped(weight, (weight.shape[0], -1)), bias)


def _by_heads(x: Node, y: Node, grouped: bool) -> Node:
    """A product in which each head of y may serve a group of x's heads."""
    if not grouped or x.shape[-3] == y.shape[-3]:
        return matmul(x, y)
    groups = ops.reshape(x, (*x.shape[:-3], y.shape[-3], -1, *x.shape[-2:]))
    product = matmul(groups, ops.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:])))
    return ops.reshape(product, (*product.shape[:-4], -1, *product.shape[-2:]))


define({
    "mm bmm": lambda x, mat2, out: matmul(x, mat2, out),
    "mv": lambda x, vec, out: matmul(x, vec, out),
    "dot": lambda x, tensor, out: matmul(x, tensor, out),
    "vdot": matmul,
    "addmm": lambda x, mat1, mat2, beta, alpha: _plus(x, matmul(mat1, mat2), beta, alpha),
    "baddbmm": lambda x, batch1, batch2, beta, alpha: _plus(x, matmul(batch1, batch2), beta, alpha),
    "addbmm": lambda x, batch1, batch2, beta, alpha: _plus(
        x, ops.total(matmul(batch1, batch2), [0]), beta, alpha
    ),
})  # fmt: skip
