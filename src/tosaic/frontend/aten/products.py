"""Matrix products and attention."""

import math

import torch

from tosaic import ops
from tosaic.frontend.aten.arithmetic import times
from tosaic.frontend.table import builds, define
from tosaic.frontend.training import warn_if_training
from tosaic.frontend.values import real
from tosaic.ir import DType, Node, TensorType, constant


def _reshaped(x: Node, shape: tuple[int, ...]) -> Node:
    """Keeps a weight constant, so that a product with it becomes a linear layer."""
    return ops.reshape(x, shape) if x.value is None else constant(x.value.reshape(shape), x.dtype)


@builds("matmul")
def matmul(x: Node, other: Node, out: TensorType | None = None) -> Node:
    if out and not x.size:
        return constant(torch.zeros(out.shape))
    x, y = real(x), real(other)
    y = _reshaped(y, (y.size, 1)) if y.rank == 1 else y
    rank = max(x.rank, y.rank)
    return ops.matmul(*(_reshaped(t, (1,) * (rank - t.rank) + t.shape) for t in (x, y)))


@builds("linear")
def linear(x: Node, weight: Node, bias: Node | None) -> Node | None:
    if weight.rank != 2 or x.dtype is not DType.FLOAT32:
        return None
    if weight.value is None:
        y = matmul(x, ops.permute(weight, (1, 0)))
    elif bias is not None and bias.value is not None and bias.shape == weight.shape[:1]:
        return ops.linear(x, weight.value, bias.value)
    else:
        y = ops.linear(x, weight.value)
    return y if bias is None else ops.add(y, bias)


def _plus_product(x: Node, left: Node, right: Node, beta: float, alpha: float) -> ops.Operand:
    product = times(matmul(left, right), alpha)
    return ops.add(product, times(real(x), beta)) if beta else product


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
    return _by_heads(ops.Softmax(scores.rank - 1)(scores), value, enable_gqa)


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
    "addmm": lambda x, mat1, mat2, beta, alpha: _plus_product(x, mat1, mat2, beta, alpha),
    "baddbmm": lambda x, batch1, batch2, beta, alpha: _plus_product(x, batch1, batch2, beta, alpha),
})  # fmt: skip
