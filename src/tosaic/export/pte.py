"""An ExecuTorch program that calls the stock EthosUBackend or VgfBackend once.

Importing this module needs the executorch extra.
"""

import math
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.tensor import scalar_type_enum
from executorch.exir.version import EXECUTORCH_SCHEMA_VERSION
from torch.utils._pytree import tree_structure, treespec_dumps

from tosaic.export.deployment import Deployment
from tosaic.export.ethos_u_payload import ethos_u_payload
from tosaic.export.vgf import vgf_file
from tosaic.ports.port import Port, State
from tosaic.program.memory import aligned

_CHANNELS_LAST = (0, 2, 3, 1)


def delegate_payload(deployment: Deployment) -> tuple[str, bytes]:
    """The name of the stock backend that runs a program, and what that backend loads."""
    if deployment.target.name == "vgf":
        return "VgfBackend", vgf_file(deployment)
    return "EthosUBackend", ethos_u_payload(deployment)


def pte_file(deployment: Deployment, *, float_ports: bool) -> bytes:
    """With `float_ports`, the CPU quantises and dequantises, as in the Arm backend's own files."""
    backend, payload = delegate_payload(deployment)
    forward = _Method("forward")

    def converted(port: Port) -> bool:
        return float_ports and port.scale is not None and port.model_dtype.is_floating_point

    inputs = {port: forward.port(port, port.dtype) for port in deployment.inputs}
    outputs = {port: forward.port(port, port.dtype) for port in deployment.outputs}
    for port in sorted(inputs, key=lambda port: port.index):
        forward.plan.inputs.append(
            forward.port(port, "float32") if converted(port) else inputs[port]
        )
        if converted(port):
            forward.convert("quantize", port, forward.plan.inputs[-1], inputs[port])
    # A backend copies its inputs in before it copies its outputs out, so one tensor can be both.
    state = [forward.state(state, index + 1) for index, state in enumerate(deployment.state)]
    forward.delegate(backend, [*inputs.values(), *state, *outputs.values(), *state])
    for port in sorted(outputs, key=lambda port: port.index):
        forward.plan.outputs.append(
            forward.port(port, "float32") if converted(port) else outputs[port]
        )
        if converted(port):
            forward.convert("dequantize", port, outputs[port], forward.plan.outputs[-1])

    methods = [forward]
    for side, ports in (("input", inputs), ("output", outputs)):
        for port in ports:
            if port.scale is not None and not converted(port):
                methods += _quantization_getters(f"{side}{port.index}", port)
    placeholder = schema.Buffer(b"")  # Index 0 stands for a tensor with no data.
    program = schema.Program(
        version=EXECUTORCH_SCHEMA_VERSION,
        execution_plan=[method.finish() for method in methods],
        constant_buffer=[placeholder],
        backend_delegate_data=[schema.BackendDelegateInlineData(payload)],
        segments=[],
        constant_segment=schema.SubsegmentOffsets(0, []),
    )
    initial = [placeholder, *(schema.Buffer(state.initial_bytes) for state in deployment.state)]
    return bytes(serialize_pte_binary(PTEFile(program, initial), extract_delegate_segments=True))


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


def _quantization_getters(prefix: str, port: Port) -> list["_Method"]:
    """Methods such as input0_scale, named as ExecuTorch's QuantizeInputs pass names them."""
    getters = []
    for name, value in _quantization(port).items():
        getters.append(getter := _Method(f"{prefix}_{name}"))
        getter.plan.outputs.append(getter.value(value))
    return getters


class _Method:
    def __init__(self, name: str) -> None:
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
        self._planned_bytes = 0

    def value(self, value: Any) -> int:
        self.plan.values.append(schema.EValue(value))
        return len(self.plan.values) - 1

    def port(self, port: Port, dtype: str) -> int:
        """ExecuTorch knows one dim order for images. Any other order goes into the shape."""
        if port.permutation == _CHANNELS_LAST:
            return self._tensor(port.shape, port.permutation, dtype)
        shape = tuple(port.shape[axis] for axis in port.permutation)
        return self._tensor(shape, tuple(range(len(shape))), dtype)

    def state(self, state: State, initial: int) -> int:
        order = tuple(range(len(state.device_shape)))
        return self._tensor(state.device_shape, order, state.dtype, initial)

    def convert(self, direction: str, port: Port, source: int, result: int) -> None:
        operator = schema.Operator(f"quantized_decomposed::{direction}_per_tensor", "out")
        if operator not in self.plan.operators:
            self.plan.operators.append(operator)
        options = [*_quantization(port).values()] + [schema.Null()] * (direction == "dequantize")
        # The result comes twice: as the `out` argument, and as what the kernel returns.
        arguments = [source, *map(self.value, options), result, result]
        call = schema.KernelCall(self.plan.operators.index(operator), arguments)
        self._chain.instructions.append(schema.Instruction(call))

    def delegate(self, backend: str, arguments: list[int]) -> None:
        payload = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, 0)
        self.plan.delegates.append(schema.BackendDelegate(backend, payload, compile_specs=[]))
        self._chain.instructions.append(schema.Instruction(schema.DelegateCall(0, arguments)))

    def finish(self) -> Any:
        inputs, outputs = tuple(self.plan.inputs), tuple(self.plan.outputs)
        nestings: tuple[object, ...] = (inputs, {}), outputs[0] if len(outputs) == 1 else outputs
        self.plan.container_meta_type = schema.ContainerMetadata(
            *(treespec_dumps(tree_structure(nesting)) for nesting in nestings)
        )
        if self._planned_bytes:
            self.plan.non_const_buffer_sizes = [0, self._planned_bytes]
        return self.plan

    def _tensor(
        self, shape: tuple[int, ...], order: tuple[int, ...], dtype: str, initial: int = 0
    ) -> int:
        tensor = schema.Tensor(
            scalar_type=scalar_type_enum(getattr(torch, dtype)),
            storage_offset=0,
            sizes=list(shape),
            dim_order=list(order),
            requires_grad=False,
            layout=0,
            data_buffer_idx=initial,
            allocation_info=schema.AllocationDetails(1, self._planned_bytes, 0),
            shape_dynamism=schema.TensorShapeDynamism.STATIC,
        )
        self._planned_bytes += aligned(math.prod(shape) * getattr(torch, dtype).itemsize)
        return self.value(tensor)
