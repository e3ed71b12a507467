"""An ExecuTorch program in which each method calls the stock EthosUBackend or VgfBackend once.

Importing this module needs the executorch extra.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.tensor import scalar_type_enum
from executorch.exir.version import EXECUTORCH_SCHEMA_VERSION
from torch.utils._pytree import tree_structure, treespec_dumps

from tosaic.errors import InvalidInput
from tosaic.export.deployment import Deployment
from tosaic.export.ethos_u_payload import ethos_u_payload
from tosaic.export.linux import for_linux
from tosaic.export.vgf import vgf_file
from tosaic.ports.port import Port, State
from tosaic.program import Executable
from tosaic.targets.allocation import ALIGNMENT, aligned

RESET = "reset_state"
_CHANNELS_LAST = (0, 2, 3, 1)
_PRIVATE, _SHARED = 1, 2
"""Planned memories, numbered as ExecuTorch's share_mutable_buffers numbers them."""


def delegate_payload(deployment: Deployment, weights_key: str | None = None) -> tuple[str, bytes]:
    """The name of the stock backend that runs a program, and what that backend loads."""
    if deployment.target.name == "vgf":
        return "VgfBackend", vgf_file(deployment)
    return "EthosUBackend", ethos_u_payload(deployment, weights_key)


def pte_file(executable: Executable, *, float_ports: bool, linux: bool = False) -> bytes:
    """With `float_ports`, the CPU quantises and dequantises, as in the Arm backend's own files."""
    several = len(executable.methods) > 1
    shared = several and bool(executable.state)
    contents, named_data, methods = _Contents(), NamedDataStore(), []
    for name in executable.methods:
        deployment, key = Deployment.of(executable, name), None
        deployment = for_linux(deployment) if linux else deployment
        if several and deployment.step.npu and (weights := deployment.step.npu.weights):
            key = hashlib.sha256(weights).hexdigest()  # The backend requires 64 characters.
            named_data.add_named_data(key, weights, alignment=ALIGNMENT)
        method = _Method(name, contents)
        if shared:
            state = _shared_state(method, executable.state, always_reset=False)
        else:
            state = {slot: method.own_state(slot) for slot in executable.state}
        _call(method, deployment, delegate_payload(deployment, key), state, float_ports)
        methods.append(method)
        for side, ports in (("input", deployment.inputs), ("output", deployment.outputs)):
            for port in ports:
                if port.scale is not None and not _is_converted(port, float_ports):
                    prefix = f"{name}_" * several + f"{side}{port.index}"
                    methods += _quantization_getters(prefix, port, contents)
    if shared:
        methods.append(_Method(RESET, contents))
        _shared_state(methods[-1], executable.state, always_reset=True)
    for name, count in Counter(method.plan.name for method in methods).items():
        if count > 1:
            raise InvalidInput(f"a .pte file needs the name {name} itself", "rename that method")

    program = schema.Program(
        version=EXECUTORCH_SCHEMA_VERSION,
        execution_plan=[method.finish() for method in methods],
        constant_buffer=contents.constants,
        backend_delegate_data=contents.payloads,
        segments=[],
        constant_segment=schema.SubsegmentOffsets(0, []),
    )
    file = PTEFile(program, contents.initial_values, named_data.get_named_data_store_output())
    return bytes(serialize_pte_binary(file, extract_delegate_segments=True))


def _is_converted(port: Port, float_ports: bool) -> bool:
    return float_ports and port.scale is not None and port.model_dtype.is_floating_point


def _call(
    method: "_Method",
    deployment: Deployment,
    delegate: tuple[str, bytes],
    state: Mapping[State, int],
    float_ports: bool,
) -> None:
    inputs = {port: method.port(port, port.dtype) for port in deployment.inputs}
    outputs = {port: method.port(port, port.dtype) for port in deployment.outputs}
    for port in sorted(inputs, key=lambda port: port.index):
        converted = _is_converted(port, float_ports)
        method.plan.inputs.append(method.port(port, "float32") if converted else inputs[port])
        if converted:
            method.convert("quantize", port, method.plan.inputs[-1], inputs[port])
    # A backend copies its inputs in before it copies its outputs out, so one tensor can be both.
    reads, writes = ([state[x] for x in slots] for slots in (deployment.reads, deployment.writes))
    method.delegate(*delegate, [*inputs.values(), *reads, *outputs.values(), *writes])
    for port in sorted(outputs, key=lambda port: port.index):
        converted = _is_converted(port, float_ports)
        method.plan.outputs.append(method.port(port, "float32") if converted else outputs[port])
        if converted:
            method.convert("dequantize", port, outputs[port], method.plan.outputs[-1])


def _shared_state(
    method: "_Method", state: Sequence[State], *, always_reset: bool
) -> dict[State, int]:
    """State in the memory that methods share, with a flag that says whether it has its values.

    Initial values in the file would not do: the runtime writes those whenever it loads a method,
    and ExecuTorch's Module loads each at its first call.
    """
    tensors = {x: method.tensor(x.device_shape, x.dtype, memory=_SHARED) for x in state}
    ready = method.tensor((1,), "bool", memory=_SHARED)
    with nullcontext() if always_reset else method.unless(ready):
        for slot, tensor in tensors.items():
            if len(values := slot.initial.unique()) == 1:
                method.fill(tensor, slot.device_shape, values.item())
            else:
                method.kernel("aten::clone", [method.initial_value(slot), schema.Null()], tensor)
        method.fill(ready, (1,), True)
    return tensors


def _quantization(port: Port) -> dict[str, Any]:
    """The arguments of the quantise kernels, in order."""
    dtype = getattr(torch, port.dtype)
    return {
        "scale": schema.Double(float(port.scale or 1)),
        "zp": schema.Int(port.zero_point or 0),
        "quant_min": schema.Int(torch.iinfo(dtype).min),
        "quant_max": schema.Int(torch.iinfo(dtype).max),
        "dtype": schema.Int(int(scalar_type_enum(dtype))),
    }


def _quantization_getters(prefix: str, port: Port, contents: "_Contents") -> list["_Method"]:
    """Methods such as input0_scale, named as ExecuTorch's QuantizeInputs pass names them."""
    getters = []
    for name, value in _quantization(port).items():
        getters.append(getter := _Method(f"{prefix}_{name}", contents))
        getter.plan.outputs.append(getter.value(value))
    return getters


class _Contents:
    """What methods refer to by index. Among buffers, index 0 stands for a tensor with no data."""

    def __init__(self) -> None:
        self.payloads: list[Any] = []
        self.constants = [schema.Buffer(b"")]
        self.initial_values = [schema.Buffer(b"")]


class _Method:
    def __init__(self, name: str, contents: _Contents) -> None:
        self._contents = contents
        self._chain = schema.Chain(inputs=[], outputs=[], instructions=[], stacktrace=None)
        self.plan = schema.ExecutionPlan(
            name=name,
            container_meta_type=None,
            values=[],
            inputs=[],
            outputs=[],
            chains=[self._chain],
            operators=[],
            delegates=[],
            non_const_buffer_sizes=[0],
        )

    def value(self, value: Any) -> int:
        self.plan.values.append(schema.EValue(value))
        return len(self.plan.values) - 1

    def tensor(
        self,
        shape: tuple[int, ...],
        dtype: str,
        order: tuple[int, ...] | None = None,
        memory: int | None = _PRIVATE,
        data: int = 0,
    ) -> int:
        """With no memory, it is a constant."""
        allocation, sizes = None, self.plan.non_const_buffer_sizes
        if memory:
            sizes += [0] * (memory + 1 - len(sizes))
            allocation = schema.AllocationDetails(memory, sizes[memory], 0)
            sizes[memory] += aligned(math.prod(shape) * getattr(torch, dtype).itemsize)
        tensor = schema.Tensor(
            scalar_type=scalar_type_enum(getattr(torch, dtype)),
            storage_offset=0,
            sizes=list(shape),
            dim_order=list(order or range(len(shape))),
            requires_grad=False,
            layout=0,
            data_buffer_idx=data,
            allocation_info=allocation,
            shape_dynamism=schema.TensorShapeDynamism.STATIC,
        )
        return self.value(tensor)

    def port(self, port: Port, dtype: str) -> int:
        """ExecuTorch knows one dim order for images. Any other order goes into the shape."""
        if port.permutation == _CHANNELS_LAST:
            return self.tensor(port.shape, dtype, port.permutation)
        return self.tensor(tuple(port.shape[axis] for axis in port.permutation), dtype)

    def own_state(self, slot: State) -> int:
        buffers = self._contents.initial_values
        buffers.append(schema.Buffer(slot.initial_bytes))
        return self.tensor(slot.device_shape, slot.dtype, data=len(buffers) - 1)

    def initial_value(self, slot: State) -> int:
        buffers, buffer = self._contents.constants, schema.Buffer(slot.initial_bytes)
        if buffer not in buffers:
            buffers.append(buffer)
        return self.tensor(slot.device_shape, slot.dtype, memory=None, data=buffers.index(buffer))

    def kernel(self, name: str, arguments: Sequence[Any], result: int) -> None:
        """An argument is a value's index, or else a new value."""
        operator = schema.Operator(name, "out")
        if operator not in self.plan.operators:
            self.plan.operators.append(operator)
        indices = [x if isinstance(x, int) else self.value(x) for x in arguments]
        # The result comes twice: as the `out` argument, and as what the kernel returns.
        self._emit(
            schema.KernelCall(self.plan.operators.index(operator), [*indices, result, result])
        )

    def fill(self, tensor: int, shape: tuple[int, ...], value: float) -> None:
        sizes = schema.IntList([self.value(schema.Int(size)) for size in shape])
        kind = {bool: schema.Bool, int: schema.Int, float: schema.Double}[type(value)]
        self.kernel("aten::full", [sizes, kind(value)], tensor)

    def convert(self, direction: str, port: Port, source: int, result: int) -> None:
        options = [*_quantization(port).values()] + [schema.Null()] * (direction == "dequantize")
        self.kernel(f"quantized_decomposed::{direction}_per_tensor", [source, *options], result)

    def delegate(self, backend: str, payload: bytes, arguments: list[int]) -> None:
        payloads = self._contents.payloads
        reference = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, len(payloads))
        payloads.append(schema.BackendDelegateInlineData(payload))
        self.plan.delegates.append(schema.BackendDelegate(backend, reference, compile_specs=[]))
        self._emit(schema.DelegateCall(len(self.plan.delegates) - 1, arguments))

    @contextmanager
    def unless(self, condition: int) -> Iterator[None]:
        """The only jump is taken on false, so it takes two to skip the body on true."""
        self._emit(schema.JumpFalseCall(condition, len(self._chain.instructions) + 2))
        self._emit(skip := schema.JumpFalseCall(self.value(schema.Bool(False)), 0))
        yield
        skip.destination_instruction = len(self._chain.instructions)

    def finish(self) -> Any:
        inputs, outputs = tuple(self.plan.inputs), tuple(self.plan.outputs)
        nestings: tuple[object, ...] = (inputs, {}), outputs[0] if len(outputs) == 1 else outputs
        self.plan.container_meta_type = schema.ContainerMetadata(
            *(treespec_dumps(tree_structure(nesting)) for nesting in nestings)
        )
        return self.plan

    def _emit(self, call: Any) -> None:
        self._chain.instructions.append(schema.Instruction(call))
