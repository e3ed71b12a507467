"""Small programs built straight from TOSA operators, for testing what comes after the compiler."""

from dataclasses import replace
from functools import cache

import torch
from torch.utils._pytree import tree_structure

from tosaic import tosa
from tosaic.compiled import Program
from tosaic.ir import DType, Graph, Input, TensorType, constant
from tosaic.ports.port import Port, State
from tosaic.program import Executable, Method, Signature, describe_structure
from tosaic.report import Report
from tosaic.targets import EthosU, resolve_target
from tosaic.targets.ethos_u.vela.compiler import compile_for_npu
from tosaic.tosa.fixed_point import split_scale


def int8_input(*shape):
    return Input("x", TensorType(shape, DType.INT8))()


def convolve(x, channels, kernel=(3, 3), pad=(1, 1, 1, 1), seed=0):
    random = torch.Generator().manual_seed(seed)
    weight = torch.randint(-127, 128, (channels, *kernel, x.shape[3]), generator=random)
    bias = torch.randint(-999, 999, (channels,), generator=random)
    operands = x, constant(weight, DType.INT8), constant(bias, DType.INT32)
    total = tosa.Conv2d(pad, (1, 1), (1, 1))(*operands)
    scale = 0.008 / weight[0].numel() ** 0.5
    return tosa.Rescale(DType.INT8, *split_scale(scale, 32))(total)


def cnn_graph(size=16):
    x = int8_input(1, size, size, 3)
    return Graph((x,), (convolve(convolve(convolve(x, 32), 32), 4),))


def port(name, index, node, scale=0.05, zero_point=-3):
    order = tuple(range(node.rank))
    if node.dtype is DType.FLOAT32:
        scale = zero_point = None
    return Port(name, index, node.shape, order, node.shape, str(node.dtype), scale, zero_point)


def program_of(graph, target, names=(), state=(), results=None):
    """Ports take `names` in turn, and then numbered ones."""
    names = iter(names)
    inputs, outputs = (
        tuple(
            port(next(names, f"{side}{i}"), i, x)
            for i, x in enumerate(nodes[: len(nodes) - len(state)])
        )
        for side, nodes in (("x", graph.inputs), ("y", graph.outputs))
    )
    if results is None:
        results = tuple(range(len(outputs))) if len(outputs) > 1 else 0
    slots, structure = tuple(x.name for x in state), describe_structure(tree_structure(results), {})
    signature = Signature(inputs, outputs, structure, slots, slots)
    target, data = resolve_target(target), tosa.serialize(graph)
    npu = compile_for_npu(data, target) if isinstance(target, EthosU) else None
    methods = {"forward": Method.whole(signature, data, npu)}
    return Program(Executable(target, methods, state), Report(target=target.name))


def with_ports(program, inputs, outputs):
    (method,) = program.executable.methods.values()
    method = replace(method, signature=replace(method.signature, inputs=inputs, outputs=outputs))
    return Program(replace(program.executable, methods={"forward": method}), program.report)


@cache
def cnn(target="ethos-u55-128"):
    return program_of(cnn_graph(), target)


def streaming(target="ethos-u55-128"):
    """A causal convolution over frames of 8 values, which keeps the last two of them."""
    frame, history = int8_input(1, 1, 1, 8), int8_input(1, 1, 2, 8)
    window = tosa.Concat(2)(history, frame)
    result = convolve(window, 4, kernel=(1, 3), pad=(0, 0, 0, 0))
    kept = tosa.Slice((0, 0, 1, 0), history.shape)(window)
    initial = torch.arange(-8, 8, dtype=torch.int8).reshape(history.shape)
    state = State("history", history.shape, history.shape, "int8", 0.05, -3, initial)
    return program_of(Graph((frame, history), (result, kept)), target, state=(state,))


def noise(program, seed=0):
    random = torch.Generator().manual_seed(seed)
    return [
        torch.randint(256, p.device_shape, generator=random).to(getattr(torch, p.dtype))
        if p.camera
        else 2 * torch.randn(p.shape, generator=random)
        for p in program.inputs
    ]


def awkward(target="ethos-u85-256", names=()):
    """Ports of every type: an input that nothing reads, and outputs that are inputs or repeats."""
    unused, x = int8_input(7), int8_input(1, 4, 4, 3)
    wide = Input("wide", TensorType((5,), DType.INT16))()
    y, square = convolve(x, 5), tosa.Mul()(wide, wide)
    return program_of(Graph((unused, x, wide), (y, wide, square, y)), target, names)
