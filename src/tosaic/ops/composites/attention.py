"""Scaled dot-product attention."""

import math

import torch

from tosaic import ops
from tosaic.ir import DType, Node, constant
from tosaic.ops.composites.products import matmul


def attention(
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    causal: bool = False,
    scale: float | None = None,
    grouped: bool = False,
) -> Node:
    """On [..., heads, tokens, features]. A mask is added, or is true where a key may be seen."""
    if causal:
        mask = constant(torch.ones(query.shape[-2], key.shape[-2]).tril(), DType.BOOL)
    scores = _by_heads(query, ops.move_axis(key, -1, -2), grouped)
    scores = ops.mul(scores, query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None and mask.dtype is DType.BOOL:
        scores = ops.where(mask, scores, -math.inf)
    elif mask is not None:
        scores = ops.add(scores, mask)
    result = _by_heads(ops.Softmax(scores.rank - 1)(scores), value, grouped)
    # A query that may see no key at all gives zeros.
    visible = None if causal or mask is None else visible_keys(mask)
    if visible is None or (visible.value is not None and visible.value.any(-1).all()):
        return result
    return ops.where(ops.largest(visible, [-1]), result, 0)


def visible_keys(mask: Node, depth: int = 8) -> Node | None:
    """Where a mask is true or is not −inf; None if nothing shows that it hides anything."""
    if mask.dtype is DType.BOOL:
        return mask
    if mask.value is not None:
        return constant(shown, DType.BOOL) if not (shown := mask.value > -math.inf).all() else None
    if not depth or not isinstance(mask.op, ops.Add | ops.Where | ops.Reshape | ops.Take):
        return None
    choice = mask.inputs[:1] if isinstance(mask.op, ops.Where) else ()
    parts = [visible_keys(x, depth - 1) for x in mask.inputs[len(choice) :]]
    if not any(parts):
        return None
    combine = ops.minimum if isinstance(mask.op, ops.Add) else mask.op
    everywhere = ops.with_rank(constant(True, DType.BOOL), mask.rank)
    return ops.expand(combine(*choice, *(part or everywhere for part in parts)), mask.shape)


def _by_heads(x: Node, y: Node, grouped: bool) -> Node:
    """A product in which each head of y may serve a group of x's heads."""
    if not grouped or x.shape[-3] == y.shape[-3]:
        return matmul(x, y)
    groups = ops.reshape(x, (*x.shape[:-3], y.shape[-3], -1, *x.shape[-2:]))
    product = matmul(groups, ops.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:])))
    return ops.reshape(product, (*product.shape[:-4], -1, *product.shape[-2:]))
