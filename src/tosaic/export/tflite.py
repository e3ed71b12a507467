"""A .tflite file for TFLite Micro, laid out as Vela lays out its own.

One "ethos-u" custom operator does all the work, and an offline memory plan pins the ports to the
offsets that the command stream uses. State lives in resource variables around that operator.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import flatbuffers
import numpy as np
from ethosu.vela.tflite.BuiltinOperator import BuiltinOperator
from ethosu.vela.tflite.BuiltinOptions import BuiltinOptions
from ethosu.vela.tflite.TensorType import TensorType

from tosaic.export.deployment import Deployment
from tosaic.ports.camera import WHITE
from tosaic.ports.port import Port, State
from tosaic.targets import EthosU
from tosaic.targets.allocation import ALIGNMENT

_SCHEMA_VERSION = 3
_UNPLANNED = -1
_ETHOS_U_OPTIONS = bytes([1, 4, 1])
"""The number 1 as a FlexBuffer, which is what TFLite Micro's kernel looks for."""


def tflite_file(deployment: Deployment) -> bytes:
    npu, arena, model = deployment.npu, deployment.arena, _Model()
    main = model.subgraph()
    memory = [
        main.raw("ethos_u_command_stream", data=npu.command_stream),
        main.raw("read_only", data=npu.weights),
        main.raw("scratch", size=arena.size),
    ]
    # As in Vela's files. A driver that has fast memory refuses a larger tensor here.
    dedicated = isinstance(deployment.target, EthosU) and deployment.target.dedicated_sram
    memory.append(
        main.raw("scratch_fast", size=npu.fast_scratch_bytes) if dedicated else memory[-1]
    )
    inputs = list(map(main.port, deployment.graph_inputs, arena.inputs))
    outputs = list(map(main.port, deployment.graph_outputs, arena.outputs))
    input_count, output_count = len(deployment.inputs), len(deployment.outputs)

    slots = list(dict.fromkeys(deployment.reads + deployment.writes))
    if slots:
        initialiser = model.subgraph()
        for index, state in enumerate(slots):
            initial = initialiser.port(state, data=state.initial_bytes)
            initialiser.operator("ASSIGN_VARIABLE", [initialiser.variable(index), initial], [])
        main.operator("CALL_ONCE", [], [], "CallOnceOptions", InitSubgraphIndex=1)
    variables = {slot: main.variable(index) for index, slot in enumerate(slots)}
    for slot, earlier in zip(deployment.reads, inputs[input_count:], strict=True):
        main.operator("READ_VARIABLE", [variables[slot]], [earlier])
    main.operator("CUSTOM", memory + inputs, outputs)
    for slot, later in zip(deployment.writes, outputs[output_count:], strict=True):
        main.operator("ASSIGN_VARIABLE", [variables[slot], later], [])
    main.inputs, main.outputs = inputs[:input_count], outputs[:output_count]
    return model.finish()


class _Model:
    def __init__(self) -> None:
        self._builder = flatbuffers.Builder()
        self._buffers = [self.table("Buffer")]  # By convention, buffer 0 is empty.
        self._opcodes: list[str] = []
        self._subgraphs: list[_Subgraph] = []

    def subgraph(self) -> "_Subgraph":
        self._subgraphs.append(_Subgraph(self))
        return self._subgraphs[-1]

    def buffer(self, data: bytes) -> int:
        self._builder.Prep(ALIGNMENT, len(data))
        self._buffers.append(self.table("Buffer", Data=data))
        return len(self._buffers) - 1

    def opcode(self, name: str) -> int:
        if name not in self._opcodes:
            self._opcodes.append(name)
        return self._opcodes.index(name)

    def table(self, kind: str, /, **fields: Any) -> int:
        """Writes a table of TFLite's schema. A list holds tables, and an array holds numbers."""
        schema = import_module(f"ethosu.vela.tflite.{kind}")
        values = {name: self._inline(x) for name, x in fields.items() if x is not None}
        getattr(schema, f"{kind}Start")(self._builder)
        for name, value in values.items():
            getattr(schema, f"{kind}Add{name}")(self._builder, value)
        return int(self._builder.EndObject())

    def finish(self) -> bytes:
        offsets = [offset for subgraph in self._subgraphs for offset in subgraph.offsets]
        plan = self.buffer(_int32([0, len(self._subgraphs), len(offsets), *offsets]).tobytes())
        model = self.table(
            "Model",
            Version=_SCHEMA_VERSION,
            Description="Vela Optimised",
            OperatorCodes=[self._operator_code(name) for name in self._opcodes],
            Subgraphs=[subgraph.finish() for subgraph in self._subgraphs],
            Buffers=self._buffers,
            Metadata=[self.table("Metadata", Name="OfflineMemoryAllocation", Buffer=plan)],
        )
        self._builder.Finish(model, b"TFL3")
        return bytes(self._builder.Output())

    def _operator_code(self, name: str) -> int:
        code = getattr(BuiltinOperator, name)
        return self.table(
            "OperatorCode",
            BuiltinCode=code,
            DeprecatedBuiltinCode=min(code, BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES),
            CustomCode="ethos-u" if name == "CUSTOM" else None,
        )

    def _inline(self, value: Any) -> Any:
        match value:
            case str():
                return self._builder.CreateString(value)
            case bytes():
                return self._builder.CreateByteVector(value)
            case np.ndarray():
                return self._builder.CreateNumpyVector(value)
            case list():
                self._builder.StartVector(4, len(value), 4)
                for table in reversed(value):
                    self._builder.PrependUOffsetTRelative(table)
                return self._builder.EndVector()
        return value


class _Subgraph:
    def __init__(self, model: _Model) -> None:
        self.inputs: list[int] = []
        self.outputs: list[int] = []
        self.offsets: list[int] = []
        """Each tensor's place in the interpreter's arena."""
        self._model = model
        self._tensors: list[int] = []
        self._operators: list[int] = []

    def raw(self, name: str, *, data: bytes | None = None, size: int = 0) -> int:
        """Constant bytes, or a region of working memory."""
        if data is None:
            return self._tensor(name, [size], "uint8", offset=0)
        return self._tensor(name, [len(data)], "uint8", data=data)

    def port(self, port: Port | State, offset: int = _UNPLANNED, data: bytes | None = None) -> int:
        quantization, scale, zero_point = None, port.scale, port.zero_point
        if isinstance(port, Port) and port.camera:  # As in other files whose pixels run to 1.
            scale, zero_point = 1 / WHITE, np.iinfo(port.dtype).min
        if scale is not None:
            quantization = self._model.table(
                "QuantizationParameters",
                Scale=np.array([scale], np.float32),
                ZeroPoint=np.array([zero_point or 0], np.int64),
            )
        return self._tensor(port.name, port.device_shape, port.dtype, offset, data, quantization)

    def variable(self, index: int) -> int:
        name = f"state{index}"
        handle = self._tensor(name, [], "resource")
        self.operator("VAR_HANDLE", [], [handle], "VarHandleOptions", Container="", SharedName=name)
        return handle

    def operator(
        self, name: str, inputs: list[int], outputs: list[int], options: str = "", **fields: Any
    ) -> None:
        table = self._model.table(
            "Operator",
            OpcodeIndex=self._model.opcode(name),
            Inputs=_int32(inputs),
            Outputs=_int32(outputs),
            BuiltinOptionsType=getattr(BuiltinOptions, options or "NONE"),
            BuiltinOptions=self._model.table(options, **fields) if options else None,
            CustomOptions=_ETHOS_U_OPTIONS if name == "CUSTOM" else None,
        )
        self._operators.append(table)

    def finish(self) -> int:
        return self._model.table(
            "SubGraph",
            Tensors=self._tensors,
            Inputs=_int32(self.inputs),
            Outputs=_int32(self.outputs),
            Operators=self._operators,
        )

    def _tensor(
        self,
        name: str,
        shape: Sequence[int],
        dtype: str,
        offset: int = _UNPLANNED,
        data: bytes | None = None,
        quantization: int | None = None,
    ) -> int:
        table = self._model.table(
            "Tensor",
            Name=name,
            Shape=_int32(shape),
            Type=getattr(TensorType, dtype.upper()),
            Buffer=None if data is None else self._model.buffer(data),
            Quantization=quantization,
        )
        self._tensors.append(table)
        self.offsets.append(offset)
        return len(self._tensors) - 1


def _int32(values: Sequence[int]) -> Any:
    return np.array(values, "<i4")
