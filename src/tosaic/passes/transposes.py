"""An NPU transposes three axes at a time, and thin ones badly. Slices and joins do the rest."""

import math

from tosaic.ir import Match, Node, inverse, rewrite
from tosaic.ops import Conv, Permute, Reshape, chunks, concat, permute, reshape
from tosaic.passes.layout.view import View
from tosaic.targets import costs

_MOST_PARTS = 64
_THIN = 4


@rewrite(Permute)
def permute_by_swaps(m: Match[Permute]) -> Node | None:
    """Brings each axis forward in turn, past those that should follow it."""
    runs = View.of(m.x).permuted(m.x.shape, m.op.order).runs
    in_memory = sorted(range(len(runs)), key=lambda i: -runs[i][1])
    sizes, order = [runs[i][0] for i in in_memory], inverse(in_memory)
    if order == (1, 0, 2) and _splits_for_free(m, *sizes[1:]):
        return reshape(_swap_by_slices(m.x, 1, *sizes), m.node.shape)
    if len(order) <= 3:
        return None
    done = next(i for i, axis in enumerate(order) if axis != i)
    moved = order[done]
    blocks = (sizes[:done], sizes[done:moved], [sizes[moved]], sizes[moved + 1 :])
    outer, first, second, inner = map(math.prod, blocks)
    if inner == 1 and min(first, second) > _THIN:
        x = permute(reshape(m.x, (1, outer, first, second)), (0, 1, 3, 2))
    elif outer == 1:
        x = permute(reshape(m.x, (1, first, second, inner)), (0, 2, 1, 3))
    elif min(first, second) <= _MOST_PARTS:
        x = _swap_by_slices(m.x, outer, first, second, inner)
    else:
        return None
    now = [*range(done), moved, *range(done, moved), *range(moved + 1, len(order))]
    x = reshape(x, [sizes[axis] for axis in now])
    return reshape(permute(x, [now.index(axis) for axis in order]), m.node.shape)


def _splits_for_free(m: Match[Permute], heads: int, depth: int) -> bool:
    """A convolution for each head can write it straight into place."""
    source = m.x.inputs[0] if isinstance(m.x.op, Reshape) else m.x
    if not (isinstance(source.op, Conv) and not source.op.depthwise and m.private(m.x, source)):
        return False
    few = heads <= min(source.size // source.shape[-1], _MOST_PARTS)
    return few and source.shape[-1] == heads * depth and depth % costs.FULL_DEPTH == 0


def _swap_by_slices(x: Node, outer: int, first: int, second: int, inner: int) -> Node:
    """From [outer, first, second, inner] to [outer, second, first, inner]."""
    if second <= first:
        parts = chunks(reshape(x, (1, outer, first, second * inner)), 3, second)
        return concat(parts, 1 if outer == 1 else 2)
    return concat(chunks(reshape(x, (1, outer, first * second, inner)), 2, first), 3)
