"""A test program as a few lines of Python, so that a failure can be read, shrunk and kept.

    x = real(1, 3, 5, 5)
    y = F.conv2d(x, weight(0, 4, 3, 3, 3)).relu()
    return y, x

Each line sees `torch`, `nn`, `F`, the earlier names, and the methods of `_Draws` and `Model`.
"""

import ast
import math
import zlib
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import nn
from torch.nn import functional as F

SAMPLES = 3


class _Draws:
    """The kinds of input. A line that calls one of these declares an input of the model."""

    def __init__(self, name, sample):
        self._random = torch.Generator().manual_seed(zlib.crc32(f"{name} {sample}".encode()))

    def real(self, *shape, scale=1, offset=0):
        return torch.randn(shape, generator=self._random) * scale + offset

    def ints(self, *shape, low=0, high=9):
        return torch.randint(low, high + 1, shape, generator=self._random)

    def booleans(self, *shape):
        return torch.rand(shape, generator=self._random) > 0.4


class Model(nn.Module):
    """Runs a script. Equal calls of `weight`, `fixed` or `layer` share what they make."""

    def __init__(self, script=None):
        super().__init__()
        self.script = script
        self.eval()

    def weight(self, seed, *shape):
        """A parameter that keeps its layer's results near the size of its inputs."""
        size = math.prod(shape[1:]) ** -0.5
        return self._kept("weight", seed, shape, lambda: nn.Parameter(torch.randn(shape) * size))

    def fixed(self, seed, *shape):
        """A buffer of values between 0.25 and 2."""
        return self._kept("fixed", seed, shape, lambda: nn.Buffer(torch.rand(shape) * 1.75 + 0.25))

    def layer(self, kind, *args, **kwargs):
        return self._kept(kind.__name__, 0, (args, kwargs), lambda: kind(*args, **kwargs).eval())

    def _kept(self, kind, seed, details, make):
        key = zlib.crc32(f"{seed} {details}".encode())
        if not hasattr(self, name := f"{kind}_{key:x}"):
            with torch.random.fork_rng():
                torch.manual_seed(key)
                setattr(self, name, make())
        return getattr(self, name)

    def compute(self, expression, values):
        names = {"weight": self.weight, "fixed": self.fixed, "layer": self.layer}
        return eval(_compiled(expression), {"torch": torch, "nn": nn, "F": F, **names, **values})

    def values(self, *inputs):
        values = dict(zip(self.script.inputs, inputs, strict=True))
        for name, expression in self.script.lines.items():
            if name not in values:
                values[name] = self.compute(expression, values)
        return values

    def forward(self, *inputs):
        values = self.values(*inputs)
        return tuple(values[name] for name in self.script.outputs)


@dataclass(frozen=True)
class Script:
    lines: dict[str, str]
    outputs: tuple[str, ...]

    @staticmethod
    def parse(text):
        """Lines end at a newline or a semicolon. With no `return`, the last one is the result."""
        lines, outputs = {}, None
        for line in filter(None, map(str.strip, text.replace(";", "\n").splitlines())):
            if line.startswith("return "):
                outputs = tuple(line.removeprefix("return ").split(", "))
            else:
                name, expression = line.split(" = ", 1)
                lines[name] = expression
        return Script(lines, outputs or (list(lines)[-1],))

    def __str__(self):
        lines = [f"{name} = {expression}" for name, expression in self.lines.items()]
        return "\n".join([*lines, f"return {', '.join(self.outputs)}"])

    @cached_property
    def inputs(self):
        return [name for name, x in self.lines.items() if x.split("(")[0] in vars(_Draws)]

    def operands(self, name):
        tree = ast.parse(self.lines[name])
        return [x.id for x in ast.walk(tree) if isinstance(x, ast.Name) and x.id in self.lines]

    def ancestors(self, names):
        """`names`, and all that they are computed from."""
        found = set(names)
        for name in reversed(self.lines):
            found.update(self.operands(name) if name in found else ())
        return found

    def samples(self):
        return [tuple(draw(x, self.lines[x], i) for x in self.inputs) for i in range(SAMPLES)]


def draw(name, expression, sample):
    draws = _Draws(name, sample)
    return eval(expression, {kind: getattr(draws, kind) for kind in ("real", "ints", "booleans")})


@cache
def _compiled(expression):
    return compile(expression, "<script>", "eval")
