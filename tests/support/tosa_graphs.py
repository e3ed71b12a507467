"""Small TOSA graphs, and what Vela makes of them."""

import numpy as np
import torch

import tosaic
from tosaic import tosa
from tosaic.ir import DType, Graph, Input, TensorType, constant
from tosaic.targets import EthosU
from tosaic.targets.ethos_u.stream import InvalidStream, emulate
from tosaic.targets.ethos_u.vela.compiler import compile_for_npu
from tosaic.tosa.fixed_point import split_scale

U55, U85 = EthosU("ethos-u55-128"), EthosU("ethos-u85-256")
I8, I16, I32 = DType.INT8, DType.INT16, DType.INT32
ADD = tosa.Elementwise("ADD")


def given(dtype, *shape):
    return Input("x", TensorType(shape, dtype))()


def rescale(x, dtype, factor=1.0):
    return tosa.Rescale(dtype, *split_scale(factor, 16 if x.dtype is DType.INT48 else 32))(x)


def convolve(x, kernel=(1, 1), pad=(0, 0, 0, 0), stride=(1, 1), dilation=(1, 1), factor=0.01):
    shape = (2, *kernel, x.shape[3])
    weights = torch.randint(-9, 9, shape, generator=torch.Generator().manual_seed(0))
    bias = constant([0, 0], I32 if x.dtype is I8 else DType.INT48)
    total = tosa.Conv2d(pad, stride, dilation)(x, constant(weights, I8), bias)
    return rescale(total, x.dtype, factor)


def graph_of(*outputs):
    nodes = Graph((), outputs).nodes
    return Graph(tuple(x for x in nodes if isinstance(x.op, Input)), outputs)


def outcome(graph, target, meaning=None):
    """What Vela makes of a graph: "right", "wrong" or "refused"."""
    try:
        npu = compile_for_npu(tosa.serialize(graph), target)
    except tosaic.BackendError:
        return "refused"
    random = np.random.default_rng(0)
    inputs = [random.integers(-128, 128, x.shape).astype(str(x.dtype)) for x in graph.inputs]
    expected = tosa.simulate(meaning or graph, [torch.from_numpy(x) for x in inputs])
    try:
        results = emulate(npu, target, inputs)
    except InvalidStream:  # The stream reads or writes outside its tensors.
        return "wrong"
    same = all(y.startswith(x.numpy().tobytes()) for x, y in zip(expected, results, strict=True))
    return "right" if same else "wrong"


def added(dtype, *factors):
    terms = (rescale(given(dtype, 1, 1, 4, 8), I32, factor) for factor in factors)
    return rescale(ADD(*terms), dtype, 0.5 / max(factors))
