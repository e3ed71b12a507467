"""Matrix products and attention."""

import torch

from tosaic import ops
from tosaic.importers.torch.table import builds, define
from tosaic.importers.torch.training import warn_if_training
from tosaic.ir import Node, TensorType, constant
from tosaic.ops.composites.arithmetic import times
from tosaic.ops.composites.attention import attention
from tosaic.ops.composites.products import bilinear, linear, matmul


@builds("matmul vdot")
def _matmul(x: Node, other: Node, out: TensorType) -> Node:
    return matmul(x, other) if x.size else constant(torch.zeros(out.shape), out.dtype)


def _plus(x: Node, product: Node, beta: float, alpha: float) -> Node:
    return ops.add(times(product, alpha), times(x, beta)) if beta else times(product, alpha)


@builds("scaled_dot_product_attention")
def _attention(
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
    return attention(query, key, value, attn_mask, is_causal, scale, enable_gqa)


define({
    "linear": linear,
    "bilinear": lambda x, input2, weight, bias: bilinear(x, input2, weight, bias),
    "mm bmm": lambda x, mat2, out: _matmul(x, mat2, out),
    "mv": lambda x, vec, out: _matmul(x, vec, out),
    "dot": lambda x, tensor, out: _matmul(x, tensor, out),
    "addmm": lambda x, mat1, mat2, beta, alpha: _plus(x, matmul(mat1, mat2), beta, alpha),
    "baddbmm": lambda x, batch1, batch2, beta, alpha: _plus(x, matmul(batch1, batch2), beta, alpha),
    "addbmm": lambda x, batch1, batch2, beta, alpha: _plus(
        x, ops.total(matmul(batch1, batch2), [0]), beta, alpha
    ),
})  # fmt: skip
