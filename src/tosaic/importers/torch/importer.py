"""An exported program's inputs, weights, state and results, as one semantic graph."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.utils._pytree import TreeSpec

from tosaic.errors import InvalidInput, Unsupported
from tosaic.importers.torch import limits
from tosaic.importers.torch.interpreter import Interpreter
from tosaic.importers.torch.refusals import Refused
from tosaic.importers.torch.traced import Traced, is_static, type_of
from tosaic.importers.torch.tracing import TRACING
from tosaic.importers.torch.values import check_loaded
from tosaic.ir import Graph, Input, Node, Shape, unsupported
from tosaic.ir.graph import in_order


@dataclass(frozen=True)
class Tensorlike:
    name: str
    shape: Shape
    torch_dtype: torch.dtype


@dataclass(frozen=True)
class Imported:
    graph: Graph
    """Takes `inputs` and then `state`; gives `outputs` and then the new `state`."""
    inputs: tuple[Tensorlike, ...]
    outputs: tuple[Tensorlike, ...]
    state: tuple[tuple[str, Tensor], ...]
    """The name and first value of each buffer that carries something from one call to the next."""
    out_spec: TreeSpec
    literals: Mapping[int, object]
    """The results that are not tensors, by position among all the leaves of `out_spec`."""


@dataclass(frozen=True)
class _Run:
    graph: Graph
    inputs: tuple[Tensorlike, ...]
    results: list[Any]
    state: tuple[tuple[str, Tensor], ...]


def import_program(exported: ExportedProgram) -> Imported:
    run = _run(exported)
    refused = [node.op for node in run.graph.nodes if isinstance(node.op, Refused)]
    if refused:
        raise Unsupported(obstacle for op in refused for obstacle in op.obstacles)
    tensors = {i: x for i, x in enumerate(run.results) if isinstance(x, Tensor)}
    out_spec = exported.call_spec.out_spec
    outputs = tuple(
        Tensorlike(name, tuple(x.shape), x.dtype)
        for name, x in zip(output_names(out_spec, list(tensors)), tensors.values(), strict=True)
    )
    literals = {i: x for i, x in enumerate(run.results) if i not in tensors}
    return Imported(run.graph, run.inputs, outputs, run.state, out_spec, literals)


def import_graph(exported: ExportedProgram) -> Graph:
    """The graph alone, with a `Refused` node for whatever cannot be imported."""
    return _run(exported).graph


@torch.no_grad()
def _run(exported: ExportedProgram) -> _Run:
    stored = _stored(exported)
    with TRACING:
        # Only running the graph shows which tensors it writes. Most models write none.
        run, written = _run_with(exported, stored, state=())
        return _run_with(exported, stored, written)[0] if written else run


def _run_with(
    exported: ExportedProgram, stored: Mapping[str, Tensor], state: Iterable[str]
) -> tuple[_Run, list[str]]:
    signature = exported.graph_signature
    held = {name: Traced(x, x) for name, x in stored.items()}
    carried = {name: _port(name, stored[name]) for name in state}
    held |= {name: Traced(stored[name], node) for name, node in carried.items()}
    inputs: dict[Node, Tensorlike] = {}
    arguments: list[Any] = []
    placeholders = exported.graph.find_nodes(op="placeholder")
    for spec, placeholder in zip(signature.input_specs, placeholders, strict=True):
        like = placeholder.meta.get("val")
        if spec.kind is not InputKind.USER_INPUT:
            arguments.append(held.get(spec.target or ""))
        elif isinstance(like, Tensor):
            node = _port(placeholder.name, like)
            inputs[node] = Tensorlike(placeholder.name, node.shape, like.dtype)
            arguments.append(Traced(like, node))
        else:
            arguments.append(getattr(spec.arg, "value", like))

    interpreter = Interpreter()
    results = []
    returned = interpreter.run(exported.graph_module, arguments)
    for output, value in zip(signature.output_specs, returned, strict=True):
        if output.kind is OutputKind.USER_OUTPUT:
            results.append(value)
        elif output.target in held:
            held[output.target].write(value.read() if isinstance(value, Traced) else value)
    nodes = [
        x.node() if isinstance(x, Traced) else x for x in results if isinstance(x, Traced | Node)
    ]
    nodes += interpreter.refused_writes
    if not nodes:
        raise unsupported("it returns no tensor", "return the results from forward()")
    for node in nodes:
        _check_filled("an output", node.shape)
    updates = _observable(nodes, {node: held[name].node() for name, node in carried.items()})
    run = _Run(
        Graph((*inputs, *updates), (*nodes, *updates.values())),
        tuple(inputs.values()),
        results,
        tuple((name, stored[name].clone()) for name, node in carried.items() if node in updates),
    )
    return run, [name for name, x in held.items() if x.written]


def _stored(exported: ExportedProgram) -> dict[str, Tensor]:
    """The parameters, buffers and constants that the graph uses."""
    everything = {**exported.state_dict, **exported.constants}
    placeholders = exported.graph.find_nodes(op="placeholder")
    stored = {}
    for spec, placeholder in zip(exported.graph_signature.input_specs, placeholders, strict=True):
        value = everything.get(spec.target or "")
        if spec.target and isinstance(value, Tensor):
            check_loaded(spec.target, value)
            stored[spec.target] = value.detach().cpu()
            if placeholder.users:
                _check_finite(spec, stored[spec.target])
    return stored


def _check_finite(spec: InputSpec, value: Tensor) -> None:
    """Masks hold −inf, and a bound written in the code may be either infinity."""
    if not value.is_floating_point() or not value.numel():
        return
    low, high = map(float, value.float().aminmax())
    infinite = {InputKind.PARAMETER: math.inf in (-low, high), InputKind.BUFFER: high == math.inf}
    if math.isnan(high) or infinite.get(spec.kind, False):
        raise InvalidInput(
            f"{spec.target} holds {'NaN' if math.isnan(high) else 'infinity'}",
            "load a checkpoint from before training diverged, or repair it with torch.nan_to_num",
        )


def _port(name: str, like: Tensor) -> Node:
    if not is_static(like):
        raise unsupported(
            f"input {name} has the dynamic shape {list(like.shape)}, and TOSA needs fixed ones",
            "pass example_inputs of the shapes to compile for, or export without dynamic_shapes",
        )
    _check_filled(f"input {name}", tuple(like.shape))
    limits.check_tensor(like.shape)
    return Input(name, type_of(like))()


def _check_filled(what: str, shape: Shape) -> None:
    if 0 in shape:
        raise unsupported(
            f"{what} has the shape {list(shape)}, and TOSA has no empty tensors",
            "leave it out of the model's arguments and results",
        )


def _observable(outputs: list[Node], updates: dict[Node, Node]) -> dict[Node, Node]:
    """The state that some output depends on, now or in a later call."""
    live: set[Node] = set()
    while fresh := in_order(outputs, known=live) if updates else ():
        live.update(fresh)
        outputs = [new for old, new in updates.items() if old in live]
    return {old: new for old, new in updates.items() if old in live}


def output_names(spec: TreeSpec, leaves: list[int]) -> list[str]:
    """Names from the keys and fields on the way to each leaf, or else from its position."""
    paths = list(_paths(spec))
    names = []
    for i, leaf in enumerate(leaves):
        if all(isinstance(step, int) for step in paths[leaf]):
            names.append("output" if len(leaves) == 1 else f"output_{i}")
        else:
            steps = ["output"] * isinstance(paths[leaf][0], int) + paths[leaf]
            names.append("_".join(map(str, steps)))
    return [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names)]


def _paths(spec: TreeSpec) -> Iterable[list[int | str]]:
    if spec.is_leaf():
        yield []
        return
    keys: Any = getattr(spec.context, "_fields", None)
    if isinstance(spec.type, type) and (issubclass(spec.type, Mapping) or is_dataclass(spec.type)):
        context = spec.context if isinstance(spec.context, list | tuple) else ()
        keys = next((part for part in context if isinstance(part, list)), context)
    named = keys is not None and len(keys) == spec.num_children
    for i, child in enumerate(spec.children()):
        for rest in _paths(child):
            yield [str(keys[i]) if named else i, *rest]
