"""Rewrites what a target lacks, or runs badly, into what it has. Exact unless a rule says not."""

from dataclasses import replace

import torch

from tosaic.ir import DType, Match, Node, Rule, constant, rewrite, unsupported, wide
from tosaic.ops import (
    ArgMax,
    Clamp,
    Constraint,
    Conv,
    Function,
    Gather,
    MatMul,
    MaxPool,
    Peak,
    Pow,
    Resize,
    Where,
    Window,
    add,
    cast,
    equal,
    greater_equal,
    largest,
    logical_not,
    matmul,
    maximum,
    minimum,
    mul,
    narrow,
    pad,
    permute,
    reshape,
    sub,
    take,
    total,
)
from tosaic.ops.window import fold_width
from tosaic.targets import Target
from tosaic.targets.ethos_u import limits

_MILD_DILATION = 64
"""Up to this, a kernel of any likely length stays within TOSA's longest window."""


@rewrite(Resize)
def choose_resize(m: Match[Resize], target: Target) -> Node | None:
    if m.op.native:
        return None
    native = m.op.find_native(target, m.x.type)
    return replace(m.op, native=native)(m.x) if native else m.op.by_axes(m.x)


@rewrite(Where)
def select_by_arithmetic(m: Match[Where]) -> Node:
    condition, yes, no = m.inputs
    if m.node.dtype is DType.BOOL:
        return maximum(minimum(condition, yes), minimum(logical_not(condition), no))
    terms, same = [], Constraint()  # On one scale, a value that is kept is not rounded again.
    for truth, x in ((condition, yes), (logical_not(condition), no)):
        if x.value is not None and not x.value.isfinite().all():
            raise unsupported(
                "this puts an infinity into a tensor, and integers cannot hold one",
                "use a finite value just outside the range of the data",
            )
        terms.append(mul(cast(truth, x.dtype), x))
    return same(add(*map(same, terms))) if m.node.dtype is DType.FLOAT32 else add(*terms)


@rewrite(Conv)
def stride_by_packing(m: Match[Conv], longest: int) -> Node | None:
    """Blocks of stride × stride pixels become channels, and the stride becomes 1."""
    conv, x = m.op, m.x
    if conv.depthwise or conv.pointwise or max(_strides(conv.window, m.node)) <= longest:
        return None
    weight, window = conv.weight, conv.window
    for _ in range(2):  # The width, and then the height by way of a transposed view.
        stride = window.stride[1]
        if stride > longest:
            count = window.counts(x.shape, weight.shape[1:3])[1]
            spare = -x.shape[2] % stride
            weight, window = fold_width(weight, window, x.shape[2], 1)
            x = reshape(pad(x, 2, 0, spare), (*x.shape[:2], -1, x.shape[3] * stride))
            after = count + weight.shape[2] - 1 - window.pad[2] - x.shape[2]
            x = pad(x, 2, 0, min(after, 0))
            window = replace(window, pad=(*window.pad[:3], max(after, 0)))
        x, weight = permute(x, (0, 2, 1, 3)), weight.transpose(1, 2)
        top, bottom, left, right = window.pad
        window = Window(window.stride[::-1], (left, right, top, bottom), window.dilation[::-1])
    return replace(conv, weight=weight.contiguous(), window=window)(x)


def _strides(window: Window, result: Node) -> list[int]:
    return [stride if result.shape[1 + i] > 1 else 1 for i, stride in enumerate(window.stride)]


@rewrite(Conv, MaxPool)
def stride_by_skipping(m: Match[Conv | MaxPool], longest: int) -> Node | None:
    """Takes a stride that divides the one asked for, and drops the results in between."""
    window = m.op.window
    if window == Window() or max(strides := _strides(window, m.node)) <= longest:
        return None
    rows, columns = (max(n for n in range(1, longest + 1) if s % n == 0) for s in strides)
    y = replace(m.op, window=replace(window, stride=(rows, columns)))(m.x)
    for axis, step in ((1, strides[0] // rows), (2, strides[1] // columns)):
        y = take(y, axis, range(0, m.node.shape[axis] * step, step))
    return y


@rewrite(Conv)
def dilate_by_reshaping(m: Match[Conv], longest: int) -> Node | None:
    """In a signal laid out as rows of `dilation` samples, a kernel's taps lie in one column."""
    window, (batch, height, width, depth) = m.op.window, (1, 1, 1, 1, *m.x.shape)[-4:]
    rate, left = window.dilation[1], window.pad[2]
    signal = m.op.weight.shape[1] == batch == height == 1 and window.stride == (1, 1)
    if rate <= longest or not signal or any(window.pad[:2]):
        return None
    x = pad(m.x, 2, left % rate, -(left % rate + width) % rate)
    rows = -(-m.node.shape[2] // rate)
    below = rows + m.op.weight.shape[2] - 1 - left // rate - x.shape[2] // rate
    upright = Window(pad=(left // rate, max(below, 0), 0, 0))
    conv = replace(m.op, weight=m.op.weight.transpose(1, 2), window=upright)
    y = conv(reshape(x, (1, -1, rate, depth)))
    return narrow(reshape(y, (1, 1, -1, y.shape[3])), 2, 0, m.node.shape[2])


@rewrite(Conv, MaxPool)
def pad_explicitly(m: Match[Conv | MaxPool]) -> Node | None:
    """A convolution gets zeros, and a max pool copies of the edge, which change no maximum."""
    window, x = m.op.window, m.x
    if all(limits.pads(amount, window.dilation[i // 2]) for i, amount in enumerate(window.pad)):
        return None
    for axis, (before, after) in enumerate((window.pad[:2], window.pad[2:]), 1):
        last = x.shape[axis] - 1
        edged = [min(max(i, 0), last) for i in range(-before, last + 1 + after)]
        x = pad(x, axis, before, after) if isinstance(m.op, Conv) else take(x, axis, edged)
    return replace(m.op, window=replace(window, pad=(0, 0, 0, 0)))(x)


@rewrite(Conv, MaxPool)
def refuse_long_windows(m: Match[Conv | MaxPool]) -> None:
    kernel = m.op.weight.shape[1:3] if isinstance(m.op, Conv) else m.op.kernel
    longest = max(taps * rate for taps, rate in zip(kernel, m.op.window.dilation, strict=True))
    if longest > limits.MAX_WINDOW:
        raise unsupported(
            f"this window spans {longest:,} elements, and TOSA allows {limits.MAX_WINDOW:,}",
            "split it into shorter windows, and combine their results",
        )


@rewrite(Gather)
def gather_by_product(m: Match[Gather]) -> Node:
    """Multiplies the rows by one-hot vectors, which reads the whole table."""
    values, indices = m.inputs
    rows = values.shape[1]
    if indices.size * rows > limits.MAX_ONE_HOT:
        raise unsupported(
            f"Ethos-U55 and U65 cannot look up rows, here among {rows:,}, by a computed index",
            "do the look-up on the CPU and pass its result in, or use an Ethos-U85",
        )
    hits = equal(reshape(indices, (*indices.shape, 1)), constant(torch.arange(rows), DType.INT32))
    if values.dtype is DType.INT32:  # A product would round them.
        picks = mul(
            cast(reshape(hits, (*hits.shape, 1)), DType.INT32),
            reshape(values, (-1, 1, *values.shape[1:])),
        )
        return reshape(total(picks, [2]), m.node.shape)
    return cast(matmul(cast(hits, DType.FLOAT32), cast(values, DType.FLOAT32)), values.dtype)


@rewrite(Peak)
def smallest_by_largest(m: Match[Peak]) -> Node | None:
    if m.op.opcode == "REDUCE_MAX":
        return None
    if m.x.dtype is DType.BOOL:
        return logical_not(largest(logical_not(m.x), m.op.axes))
    return mul(largest(mul(m.x, -1), m.op.axes), -1)


@rewrite(Peak)
def peak_by_halving(m: Match[Peak]) -> Node | None:
    """Pools take at most 16 bits, so the halves of an axis of integers meet until one is left."""
    if m.x.dtype is not DType.INT32:
        return None
    x, keep = m.x, maximum if m.op.opcode == "REDUCE_MAX" else minimum
    for axis in m.op.axes:
        while (size := x.shape[axis]) > 1:
            x = keep(*(narrow(x, axis, start, size - size // 2) for start in (0, size // 2)))
    return x


@rewrite(Pow)
def power_by_logarithm(m: Match[Pow]) -> Node | None:
    """With one number as the base or the exponent, a power is a table as it is."""
    if any(x.value is not None and x.size == 1 for x in m.inputs):
        return None
    with wide():
        logarithm = mul(Function("LOG")(Clamp(torch.finfo().tiny)(m.x)), m.inputs[1])
    return Function("EXP")(logarithm)


@rewrite(Conv)
def split_deep_input(m: Match[Conv]) -> Node | None:
    """Each half of the channels gives a partial sum, which is rounded to 16 bits."""
    conv, depth = m.op, m.x.shape[-1]
    if conv.depthwise or depth <= limits.MAX_SIDE:
        return None
    with wide():
        halves = [
            replace(conv, weight=conv.weight[..., part], bias=conv.bias / 2)(take(m.x, -1, part))
            for part in (range(depth // 2), range(depth // 2, depth))
        ]
    return add(*halves)


@rewrite(ArgMax)
def position_by_comparing(m: Match[ArgMax], always: bool) -> Node | None:
    """Of the elements that equal the largest, the first has the most elements after it."""
    if not always and m.x.dtype is not DType.INT32:  # TOSA's ARGMAX takes at most 16 bits.
        return None
    axis, size = m.op.axis, m.x.shape[m.op.axis]
    remaining = torch.arange(size, 0, -1).reshape(-1, *(1,) * (m.x.rank - axis - 1))
    hits = cast(greater_equal(m.x, largest(m.x, [axis])), DType.INT32)
    return sub(size, largest(mul(hits, constant(remaining, DType.INT32)), [axis]))


@rewrite(MatMul)
def read_rows_of_both(m: Match[MatMul]) -> Node | None:
    """Shows layout the transpose that an NPU needs, which often undoes one of the model's."""
    if m.op.transposed:
        return None
    return replace(m.op, transposed=True)(m.x, permute(m.inputs[1], (0, 2, 1)))


def rules(target: Target) -> list[Rule]:
    chosen = [choose_resize.given(target)]
    stride = limits.MAX_STRIDE if target.family else limits.MAX_WINDOW
    dilation = limits.MAX_DILATION if target.family else _MILD_DILATION
    chosen += [stride_by_packing.given(stride), stride_by_skipping.given(stride)]
    chosen += [dilate_by_reshaping.given(dilation), refuse_long_windows]
    if target.family:
        chosen += [pad_explicitly, split_deep_input, read_rows_of_both]
    if not target.floating:
        chosen += [power_by_logarithm, position_by_comparing.given(limits.is_small_npu(target))]
    if limits.is_small_npu(target):
        chosen += [gather_by_product, peak_by_halving, smallest_by_largest]
    return chosen
