"""Makes a failing script as short as it can be while it fails in the same way."""

import re

import torch

from tests.fuzz.check import Fault, Subject
from tests.fuzz.script import Script


def shrink(script, setup, fault):
    """The smallest script found, and its fault."""
    tried = {str(script)}
    while True:
        for candidate in _smaller(script):
            if str(candidate) not in tried:
                tried.add(str(candidate))
                if (again := _fault(candidate, setup)) and again.kind == fault.kind:
                    script, fault = candidate, again
                    break
        else:
            return script, fault


def _fault(script, setup):
    try:
        subject = Subject(script)
    except (RuntimeError, IndexError):
        return None
    if not all(x.isfinite().all() for x in subject.values.values()):
        return None
    try:
        subject.check(setup)
    except Fault as fault:
        return fault
    return None


def _smaller(script):
    """One value as the only result, then one result fewer, then one computed value fewer."""
    values = Subject(script).values
    computed = [name for name in script.lines if name not in script.inputs]
    for name in computed:
        yield _pruned(script.lines, (name,))
    for i in range(len(script.outputs) * (len(script.outputs) > 1)):
        yield _pruned(script.lines, script.outputs[:i] + script.outputs[i + 1 :])
    for name in reversed(computed):
        if name not in script.outputs:
            yield _pruned(script.lines | {name: _input_like(values[name])}, script.outputs)
        for operand in script.operands(name):
            if (values[operand].shape, values[operand].dtype) == (
                values[name].shape,
                values[name].dtype,
            ):
                yield _bypassed(script, name, operand)


def _pruned(lines, outputs):
    live = Script(lines, outputs).ancestors(outputs)
    return Script({name: text for name, text in lines.items() if name in live}, outputs)


def _bypassed(script, name, operand):
    lines = {key: re.sub(rf"\b{name}\b", operand, text) for key, text in script.lines.items()}
    return _pruned(lines, tuple(operand if y == name else y for y in script.outputs))


def _input_like(x):
    sizes = "".join(f"{n}, " for n in x.shape)
    if x.dtype is torch.bool:
        return f"booleans({sizes.rstrip(', ')})"
    if x.is_floating_point():
        return f"real({sizes}scale={x.std(correction=0) or 1:.2g}, offset={x.mean():.2g})"
    return f"ints({sizes}low={x.min()}, high={x.max()})"
