"""Matrix products, of reals or of integers."""

from tosaic import ops
from tosaic.ir import DType, Node
from tosaic.ops.composites.limits import check_working
from tosaic.ops.composites.values import reshaped


def matmul(x: Node, other: Node) -> Node:
    """NumPy's product, except that the axis which a vector gains is kept."""
    y = reshaped(other, (other.size, 1)) if other.rank == 1 else other
    rank = max(x.rank, y.rank)
    x, y = (reshaped(t, (1,) * (rank - t.rank) + t.shape) for t in (x, y))
    if x.dtype is DType.FLOAT32:
        return ops.matmul(x, y)
    # Integers must stay exact, so every product is written out.
    x, y = ops.reshape(x, (*x.shape, 1)), ops.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:]))
    check_working((products := ops.mul(x, y)).size)
    return ops.reshape(ops.total(products, [-2]), (*products.shape[:-2], -1))


def linear(x: Node, weight: Node, bias: Node | None) -> Node:
    weight = reshaped(weight, (-1, x.shape[-1]))
    if weight.value is None or x.dtype is not DType.FLOAT32:
        y = matmul(x, ops.permute(weight, (1, 0)))
    elif bias is not None and bias.value is not None and bias.shape == weight.shape[:1]:
        return ops.linear(x, weight.value, bias.value.float(), ops.given_scales(weight))
    else:
        y = ops.linear(x, weight.value, None, ops.given_scales(weight))
    return y if bias is None else ops.add(y, bias)


def bilinear(x: Node, y: Node, weight: Node, bias: Node | None) -> Node:
    left, right = ops.reshape(x, (*x.shape, 1)), ops.reshape(y, (*x.shape[:-1], 1, -1))
    pairs = ops.reshape(ops.mul(left, right), (*x.shape[:-1], -1))
    return linear(pairs, reshaped(weight, (weight.shape[0], -1)), bias)
