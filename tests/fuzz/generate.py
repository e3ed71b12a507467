"""Grows a random script line by line. PyTorch runs each line, and vetoes any that is senseless."""

import math
import random
import warnings

import torch

from tests.fuzz.script import SAMPLES, Model, Script, draw
from tests.fuzz.steps import STEPS, concatenate, index

MAX_ELEMENTS = 1500
MAX_MAGNITUDE = 500
_SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16, 17)
_RANKS = (0, 1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 4, 5, 5, 6)


class Tensor(str):
    """The name of a value, which knows the value's shape and kind."""

    def __new__(cls, name, example):
        self = super().__new__(cls, name)
        self.shape, self.rank, self.size = tuple(example.shape), example.dim(), example.numel()
        self.kind = {torch.float32: "real", torch.bool: "booleans"}.get(example.dtype, "ints")
        return self


class Builder(random.Random):
    """What a step draws its choices and its operands from."""

    def __init__(self, seed):
        super().__init__(seed)
        self.model, self.lines, self.tensors = Model(), {}, []
        self.values = [{} for _ in range(SAMPLES)]
        # Each program favours a few steps, so that rare ones meet each other too.
        self.weights = {step: step.weight for step in STEPS}
        for step in self.sample(STEPS, 4) + self.sample([index, concatenate], self.pick(0, 1, 2)):
            self.weights[step] = 25

    def pick(self, *options):
        return self.choice(options)

    def maybe(self, text, chance=0.5):
        return text if self.random() < chance else ""

    def axis(self, x):
        return self.randrange(-x.rank, x.rank)

    def axes(self, x):
        return tuple(self.sample(range(x.rank), self.randint(1, max(x.rank - 1, 1))))

    def several(self, count, *options):
        """Often equal, as they are in real models."""
        if self.random() < 0.5:
            return (self.choice(options),) * count
        return tuple(self.choices(options, k=count))

    def number(self):
        return self.pick(0, 1, -1, 2, 0.5, -0.25, 3, -1.7, 0.03, 10)

    def stored(self, kind, *shape):
        """Few seeds, so that weights are often shared."""
        return f"{kind}({', '.join(map(str, (self.randrange(2), *shape)))})"

    def shape(self):
        shape = self.choices(_SIZES, k=self.choice(_RANKS))
        if len(shape) > 2 and self.random() < 0.6:
            shape[0] = 1
        while math.prod(shape) > MAX_ELEMENTS // 3:
            shape[shape.index(max(shape))] //= 2
        return shape

    def input(self, kind, shape, **options):
        if kind == "real" and self.random() < 0.4:
            options = {"scale": self.pick(0.05, 0.5, 3), "offset": self.pick(0, 0, 1, -2)}
        arguments = [*map(str, shape), *(f"{key}={value}" for key, value in options.items())]
        name, text = f"x{len(self.lines)}", f"{kind}({', '.join(arguments)})"
        return self._keep(name, text, [draw(name, text, i) for i in range(SAMPLES)])

    def like(self, shape, kind="real"):
        """An earlier value of exactly this shape, or else a new input or a constant."""
        found = [x for x in self.tensors if (x.shape, x.kind) == (tuple(shape), kind)]
        if found and self.random() < 0.8:
            return self.choice(found)
        if self.random() < 0.6:
            return self.input(kind, shape)
        text = self.stored("fixed", *shape)
        forms = {"booleans": f"({text} > 1)", "ints": f"({text} * 4).long()"}
        return forms.get(kind, self.pick(text, f"({text} - 1)"))

    def partner(self, x, kind=None):
        """An operand that broadcasts with `x`."""
        kind = kind or x.kind
        found = [y for y in self.tensors if y.kind == kind and _broadcasts(x.shape, y.shape)]
        if found and self.random() < 0.55:
            return self.choice(found)
        shape = [self.pick(n, n, 1) if n > 1 else self.pick(1, 1, 3) for n in x.shape]
        return self.like(shape[self.pick(0, self.randint(0, x.rank)) :], kind)

    def grow(self):
        """Tries to add a line, most often on the newest value."""
        x = self.tensors[-1] if self.random() < 0.65 else self.choice(self.tensors)
        steps = [step for step in STEPS if x.kind in step.kinds and x.rank in step.ranks]
        (step,) = self.choices(steps, [self.weights[step] for step in steps])
        before = len(self.tensors)
        text = step(self, x)
        try:
            results = [self.model.compute(text, values) for values in self.values]
        except (RuntimeError, ValueError, IndexError, AssertionError):
            results = []
        if results and all(map(_is_modest, results)):
            return self._keep(f"v{len(self.lines)}", text, results)
        for unused in self.tensors[before:]:
            del self.lines[unused]
        del self.tensors[before:]
        return None

    def _keep(self, name, text, results):
        self.lines[name] = text
        self.tensors.append(Tensor(name, results[0]))
        for values, result in zip(self.values, results, strict=True):
            values[name] = result
        return self.tensors[-1]


def _broadcasts(a, b):
    return all(m == n or 1 in (m, n) for m, n in zip(a[::-1], b[::-1], strict=False))


def _is_modest(x):
    return 0 < x.numel() <= MAX_ELEMENTS and x.dim() <= 6 and x.float().abs().max() < MAX_MAGNITUDE


@torch.no_grad()
def generate(seed):
    g = Builder(seed)
    for _ in range(g.pick(1, 1, 1, 2)):
        g.input(g.pick(*["real"] * 12, "ints", "booleans"), g.shape())
    with warnings.catch_warnings(action="ignore"):
        for _ in range(g.randint(1, 8)):
            while not g.grow():
                pass
    if g.random() < 0.05:
        g.lines["constant"] = g.stored("fixed", *g.shape()[:2]) + g.maybe(" * 2")
    script = Script(g.lines, ())
    read = {x for name in g.lines for x in script.operands(name)}
    outputs = [name for name in g.lines if name not in read and name not in script.inputs]
    while g.random() < 0.2:  # An input, a value in the middle, or a repeat.
        outputs.append(g.choice(g.tensors))
    g.shuffle(outputs)
    return Script(g.lines, tuple(map(str, outputs)))
