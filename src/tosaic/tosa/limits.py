"""The limits of TOSA's 8K level, which every target inherits."""

from tosaic.ir import TensorType, unsupported
from tosaic.tosa.tensor_ops import Resize

MAX_RANK = 6
MAX_WINDOW = 8192
"""The longest stride, and the longest kernel, counting its dilation."""


def check_window(span: int) -> None:
    if span > MAX_WINDOW:
        raise unsupported(
            f"this window spans {span:,} elements, and TOSA allows {MAX_WINDOW:,}",
            "split it into shorter windows, and combine their results",
        )


def resizes(op: Resize, x: TensorType) -> bool:
    """Whether the ratios, sizes and offsets pass RESIZE's ERROR_IF and LEVEL_CHECK conditions."""
    for axis in (0, 1):
        n, d = op.scale[2 * axis : 2 * axis + 2]
        sizes = (x.shape[1 + axis], op.infer(x).shape[1 + axis])
        legal = n <= 2048 and d < 16 * n and n <= 256 * d and max(sizes) < 16384
        if not (legal and -n <= op.offset[axis] < 16 * n and -16 * n <= op.border[axis] < n):
            return False
    return True
