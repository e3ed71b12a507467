"""Keys and values that several heads share are read once, and not repeated for each."""

from tosaic.ir import Match, Node, rewrite
from tosaic.ops import MatMul, Permute, Reshape, Take, permute, reshape


@rewrite(MatMul)
def multiply_by_shared_heads(m: Match[MatMul]) -> Node | None:
    """The heads of a group become more rows.

    before:  x[H × G, M, K] @ repeat(y[H, 1, K, N], G)
    after:   x[H, G × M, K] @ y[H, K, N]
    """
    x, y = m.inputs
    swapped, matrix = False, y.shape[-2:]
    while isinstance(y.op, Reshape | Permute) and y.shape[-2:] == matrix:
        if isinstance(y.op, Permute):
            if y.op.order != (*range(y.rank - 2), y.rank - 1, y.rank - 2):
                return None
            swapped, matrix = not swapped, matrix[::-1]
        (y,) = y.inputs
    repeats = isinstance(y.op, Take) and y.op.axis == y.rank - 3 and y.inputs[0].shape[-3] == 1
    if not (repeats and y.shape[-2:] == matrix):
        return None
    shared = reshape(y.inputs[0], (-1, *matrix))
    shared = permute(shared, (0, 2, 1)) if swapped else shared
    return reshape(m.op(reshape(x, (shared.shape[0], -1, x.shape[-1])), shared), m.node.shape)
