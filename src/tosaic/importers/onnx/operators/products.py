"""Matrix products, and the Fourier transforms that are such products."""

import math
import re
from collections import Counter
from functools import reduce

import torch

from tosaic import ops
from tosaic.importers.building import axis_of, moved, permuted, require, shaped
from tosaic.importers.onnx.operators.table import builds
from tosaic.ir import Node
from tosaic.ops.composites import products
from tosaic.ops.composites.arithmetic import times
from tosaic.ops.composites.limits import check_working

_Labelled = tuple[Node, list[str]]
"""A tensor, and the label of each of its axes."""

builds("MatMul")(products.matmul)


@builds("Gemm")
def gemm(
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    broadcast: int = 0,
) -> Node:
    x, weight = permuted(a, (1, 0)) if transA else a, b if transB else permuted(b, (1, 0))
    require(x.shape[1] == weight.shape[1], "the matrices do not fit each other")
    bias = times(c, beta) if c and beta else None
    if alpha == 1:
        return products.linear(x, weight, bias)
    y = times(products.linear(x, weight, None), alpha)
    return ops.add(y, bias) if bias else y


@builds("Einsum")
def einsum(*operands: Node, equation: str) -> Node:
    """Contracts the operands from left to right, each pair by one matrix product."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    pairs = zip(operands, given.split(","), strict=True)
    terms = [_without_repeats(x, _labels(term, x.rank - len(term) + 3)) for x, term in pairs]
    spread = max(sum(label.isdigit() for label in labels) for _, labels in terms)
    once = sorted(label for label, n in Counter(re.findall("[a-zA-Z]", given)).items() if n == 1)
    wanted = _labels(result if arrow else "..." + "".join(once), spread)

    def contract(first: _Labelled, i: int) -> _Labelled:
        later = {*wanted, *(label for _, labels in terms[i + 1 :] for label in labels)}
        return _contracted(first, terms[i], later)

    y, labels = _summed(*reduce(contract, range(1, len(terms)), terms[0]), set(wanted))
    return ops.permute(y, [labels.index(label) for label in wanted])


def _labels(term: str, spread: int) -> list[str]:
    """The axes under an ellipsis are numbered from the last, as they broadcast."""
    before, dots, after = term.partition("...")
    return [*before, *map(str, reversed(range(spread if dots else 0))), *after]


def _without_repeats(x: Node, labels: list[str]) -> _Labelled:
    """A label that is repeated takes a diagonal."""
    require(len(labels) == x.rank, "the equation does not fit the operands")
    if len(unique := list(dict.fromkeys(labels))) == len(labels):
        return x, labels
    axes = [unique.index(label) for label in labels]
    return moved(lambda at: torch.einsum(at, axes, range(len(unique))), x), unique


def _summed(x: Node, labels: list[str], kept: set[str]) -> _Labelled:
    y = ops.total(x, [axis for axis, label in enumerate(labels) if label not in kept])
    left = [(label, size) for label, size in zip(labels, x.shape, strict=True) if label in kept]
    return shaped(y, [size for _, size in left]), [label for label, _ in left]


def _contracted(first: _Labelled, second: _Labelled, later: set[str]) -> _Labelled:
    (x, xs), (y, ys) = _summed(*first, {*later, *second[1]}), _summed(*second, {*later, *first[1]})
    batch = [label for label in xs if label in ys and label in later]
    inner = [label for label in xs if label in ys and label not in later]
    rows, columns = [i for i in xs if i not in ys], [i for i in ys if i not in xs]

    def matrices(t: Node, labels: list[str], down: list[str], across: list[str]) -> Node:
        t = permuted(t, [labels.index(label) for label in batch + down + across])
        sizes = t.shape[len(batch) :]
        return shaped(t, (*t.shape[: len(batch)], math.prod(sizes[: len(down)]), -1))

    left, right = matrices(x, xs, rows, inner), matrices(y, ys, inner, columns)
    require(left.shape[-1] == right.shape[-2], "the operands do not fit each other")
    product = products.matmul(left, right)
    free = [x.shape[xs.index(i)] for i in rows] + [y.shape[ys.index(i)] for i in columns]
    return shaped(product, (*product.shape[:-2], *free)), batch + rows + columns


def _fourier(length: int, taken: int, bins: int, parts: int, sign: int) -> torch.Tensor:
    """matrix[bins × 2, taken × parts], where the last factor of each is real and imaginary."""
    check_working(2 * bins * taken * parts)
    angle = torch.outer(torch.arange(bins), torch.arange(taken)).double() * (
        sign * math.tau / length
    )
    cos, sin = angle.cos(), angle.sin()
    rows = torch.stack([torch.stack([cos, -sin], 2), torch.stack([sin, cos], 2)], 1)
    return rows[..., :parts].reshape(2 * bins, -1).float()


@builds("DFT")
def dft(
    x: Node, *, inverse: int, onesided: int, axis: int = -2, dft_length: int | None = None
) -> Node | None:
    if inverse and onesided:
        return None
    axis = axis_of(x, axis)
    length = dft_length or x.shape[axis]
    x = ops.move_axis(ops.narrow(x, axis, 0, min(length, x.shape[axis])), axis, -2)
    bins = length // 2 + 1 if onesided else length
    matrix = _fourier(length, x.shape[-2], bins, x.shape[-1], 1 if inverse else -1)
    y = ops.linear(shaped(x, (*x.shape[:-2], -1)), matrix / length if inverse else matrix)
    return ops.move_axis(ops.reshape(y, (*x.shape[:-2], bins, 2)), -2, axis)


@builds("STFT")
def stft(
    x: Node,
    window: Node | None = None,
    *,
    frame_step: int | list[int],
    onesided: int,
    frame_length: int | list[int] | None = None,
) -> Node:
    (batch, samples, parts), step = ops.reshape(x, (*x.shape[:2], -1)).shape, _one(frame_step)
    length = window.size if window else _one(frame_length or samples)
    require(step > 0 and 0 < length <= samples, "the frames do not fit the signal")
    count, bins = (samples - length) // step + 1, length // 2 + 1 if onesided else length
    matrix = _fourier(length, length, bins, parts, -1)
    if window is None or window.value is not None:
        kernel = matrix.unflatten(1, (length, parts)).mT * (1 if window is None else window.value)
        signal = ops.move_axis(ops.reshape(x, (batch, samples, parts)), 2, 1)
        y = ops.move_axis(ops.convolution(signal, kernel, None, [step], [(0, 0)], [1], 1), 1, 2)
    else:
        check_working(count * length)
        frames = ops.take(x, 1, [i * step + tap for i in range(count) for tap in range(length)])
        frames = ops.mul(shaped(frames, (batch, count, length, parts)), shaped(window, (-1, 1)))
        y = ops.linear(shaped(frames, (batch, count, -1)), matrix)
    return ops.reshape(y, (batch, count, bins, 2))


def _one(number: int | list[int]) -> int:
    return int(torch.tensor(number).item())
