"""The lines that a script may hold. A step turns a `Builder` and a value into an expression."""

import math

STEPS = []
ANY = ("real", "ints", "booleans")


def step(weight, kinds=("real",), ranks=range(7)):
    def register(function):
        function.weight, function.kinds, function.ranks = weight, kinds, ranks
        STEPS.append(function)
        return function

    return register


SHAPED, SPATIAL = range(1, 7), range(3, 6)


def _bias(g, count):
    return g.pick("None", g.stored("weight", count), g.stored("weight", count))


def _divisor(g, n):
    return g.choice([d for d in range(1, n + 1) if n % d == 0])


@step(6, ranks=SHAPED)
def linear(g, x):
    count = g.pick(1, 2, 3, 5, 8, 16, 24, x.shape[-1], x.shape[-1])
    return f"F.linear({x}, {g.stored('weight', count, x.shape[-1])}, {_bias(g, count)})"


@step(20, ranks=SPATIAL)
def convolution(g, x):
    n, depth = x.rank - 2, x.shape[1]
    groups = g.pick(1, 1, 1, depth, _divisor(g, depth))
    count = groups * g.pick(1, 1, 2, 3) if groups > 1 else g.pick(1, 2, 3, 4, 8, 16, depth)
    weight = g.stored("weight", count, depth // groups, *g.several(n, 1, 1, 2, 3, 3, 4, 5, 7))
    stride, padding = g.several(n, 1, 1, 1, 1, 2, 2, 3, 4, 5, 6), g.several(n, 0, 0, 1, 1, 2, 3, 4)
    if max(stride) == 1:
        padding = g.pick(padding, "'same'")
    window = f"{stride}, {padding}, {g.several(n, 1, 1, 1, 1, 2, 3, 4)}"
    return f"F.conv{n}d({x}, {weight}, {_bias(g, count)}, {window}, {groups})"


@step(5, ranks=SPATIAL)
def transposed_convolution(g, x):
    n, depth = x.rank - 2, x.shape[1]
    groups, count = g.pick(1, 1, _divisor(g, depth)), g.pick(1, 2, 3, 8)
    weight = g.stored("weight", depth, count, *g.several(n, 1, 2, 2, 3, 4, 5))
    edges = f"{g.several(n, 1, 2, 2, 3, 4)}, {g.several(n, 0, 0, 1, 2)}, {g.several(n, 0, 0, 1)}"
    rest = f"{edges}, {groups}, {g.several(n, 1, 1, 1, 2, 3)}"
    return f"F.conv_transpose{n}d({x}, {weight}, {_bias(g, count * groups)}, {rest})"


@step(8, ranks=SPATIAL)
def pool(g, x):
    n = x.rank - 2
    kernel = g.several(n, 1, 2, 2, 3, 3, 4, 5)
    stride = g.pick(kernel, g.several(n, 1, 1, 2, 2, 3, 4, 5))
    window = f"{x}, {kernel}, {stride}, {g.several(n, 0, 0, 1, 2)}"
    ceil = g.maybe(", ceil_mode=True", 0.3)
    if g.random() < 0.5:
        return f"F.max_pool{n}d({window}, {g.several(n, 1, 1, 1, 2)}{ceil})"
    divisor = g.maybe(", divisor_override=3", 0.15 * (n > 1))
    return f"F.avg_pool{n}d({window}{ceil}{g.maybe(', count_include_pad=False')}{divisor})"


@step(3, ranks=SPATIAL)
def adaptive_pool(g, x):
    sizes = g.several(x.rank - 2, 1, 1, 2, 3, 4, 7)
    return f"F.adaptive_{g.pick('avg', 'max')}_pool{x.rank - 2}d({x}, {sizes})"


@step(7, ranks=SPATIAL)
def resize(g, x):
    n = x.rank - 2
    blend = ("linear", "bilinear", "trilinear")[n - 1]
    mode = g.pick("nearest", "nearest", "nearest-exact", "area", "bicubic", blend, blend, blend)
    factors = tuple(map(float, g.several(n, 2, 2, 2, 4, 8, 3, 1.5, 0.5, 0.7, 1)))
    corners = tuple((size - 1) * 2 ** g.randint(1, 2) + 1 for size in x.shape[2:])
    size = g.pick(corners, g.several(n, 1, 2, 3, 5, 8, 11), *[f"None, {factors}"] * 2)
    aligned = g.maybe(", align_corners=True", 0.4 * (mode in (blend, "bicubic")))
    return f"F.interpolate({x}, {size}, mode='{mode}'{aligned})"


@step(6)
def clamp(g, x):
    forms = ("{}.relu()", "{}.relu()", "F.relu6({})", "F.hardtanh({})", "{}.clamp(0.2, 0.9)")
    return g.pick(*forms, "{}.clamp(max=-0.1)", "F.relu({}.clone(), inplace=True)").format(x)


@step(7)
def function(g, x):
    names = "sigmoid tanh silu gelu mish hardswish hardsigmoid leaky_relu elu softplus logsigmoid"
    if g.random() < 0.6:
        return f"F.{g.choice(names.split())}({x})"
    anywhere = (
        "abs()",
        "neg()",
        "square()",
        "exp()",
        "sin()",
        "cos()",
        "erf()",
        "atan()",
        "pow(3)",
    )
    positive = ("log()", "sqrt()", "rsqrt()", "reciprocal()", "pow(1.5)")
    steps = ("floor()", "ceil()", "round()", "sign()")
    return g.pick(
        f"{x}.{g.choice(anywhere)}",
        f"{x}.{g.choice(anywhere + steps)}",
        f"({x}.abs() + 0.2).{g.choice(positive)}",
    )


@step(12)
def arithmetic(g, x):
    y = g.partner(x)
    forms = ("{} + {}", "{} + {}", "{} - {}", "{} * {}", "{} * {}", "{} / ({}.abs() + 0.5)")
    rare = ("torch.maximum({}, {})", "torch.minimum({}, {})", "torch.sub({}, {}, alpha=-2.5)")
    return g.pick(*forms, *rare).format(*g.sample([x, y], 2))


@step(5)
def arithmetic_with_number(g, x):
    return g.pick("{} + {}", "{} - {}", "{} * {}", "{} * {}", "{1} - {0}", "{} / {}").format(
        x, g.number()
    )


@step(14, ["ints"])
def integer_arithmetic(g, x):
    y, n = g.partner(x), g.pick(2, 3, 7, -4)
    forms = ("{x} + {y}", "{x} - {y}", "{x} * {y}", "{x} * {n}", "{n} - {x}", "{x}.abs()")
    rest = ("{x}.maximum({y})", "{x}.clamp(1, 5)", "{x} // {n}", "{x} % {n}")
    return g.pick(*forms, *rest).format(x=x, y=y, n=n)


@step(2, ["real", "ints"])
def compare(g, x):
    y = g.pick(g.partner(x), g.pick(0, 1, 0.5))
    return f"{x} {g.pick('>', '>=', '<', '<=', '==', '!=')} {y}"


@step(10, ["booleans"])
def logic(g, x):
    return g.pick(f"~{x}", f"{x} {g.choice('&|^')} {g.partner(x)}")


@step(12, ["ints", "booleans"])
def conversion(g, x):
    return g.pick(f"{x}.float()", f"{x}.long()", f"{x}.bool()", f"{x} * {g.partner(x, 'real')}")


@step(2, ["real", "ints"])
def select(g, x):
    mask = g.pick(g.partner(x, "booleans"), f"{x} > 0")
    return g.pick(
        f"torch.where({mask}, {x}, {g.partner(x)})", f"{x}.masked_fill({mask}, {g.pick(0, -2, 7)})"
    )


@step(7, ANY)
def reduction(g, x):
    names = {
        "real": "mean mean mean sum sum amax amin var std logsumexp",
        "ints": "sum amax amin",
        "booleans": "sum any all",
    }
    axes = g.axes(x) if x.rank else 0
    return f"{x}.{g.choice(names[x.kind].split())}({axes}{g.maybe(', keepdim=True')})"


@step(2, ["real", "ints"], SHAPED)
def ordering(g, x):
    forms = ("argmax({})", "argmin({})", "argmax()", "max({})[0]", "cumsum({})", "cumsum({})")
    short = ["sort({})[0]", "topk(2, {})[0]"] * (x.size < 60)
    return f"{x}.{g.pick(*forms, *short).format(g.axis(x))}"


@step(4, ranks=SHAPED)
def softmax(g, x):
    axis, mask = g.axis(x), f"(torch.arange({x.shape[-1]}) > 0) & {g.partner(x, 'booleans')}"
    hidden = g.pick("-torch.inf", "-1e9", "torch.finfo(torch.float32).min")
    return g.pick(
        f"{x}.softmax({axis})",
        f"{x}.softmax({axis})",
        f"{x}.log_softmax({axis})",
        f"{x}.masked_fill({mask}, {hidden}).softmax(-1)",
    )


@step(7, ranks=range(2, 6))
def norm(g, x):
    depth, last = x.shape[1], x.shape[-g.pick(1, 1, 2) :]
    gain, offset = g.stored("fixed", depth), g.stored("weight", depth)
    # In a group of one element, PyTorch's own rounding error is far larger than tosaic's.
    groups = _divisor(g, depth) if math.prod(x.shape[2:]) > 1 else 1
    return g.pick(
        *[f"F.batch_norm({x}, {offset}, {gain}, {g.stored('weight', depth)}, {offset})"] * 3,
        f"F.layer_norm({x}, {last}, {g.stored('fixed', *last)}, {g.stored('weight', *last)})",
        f"F.rms_norm({x}, {last}, eps=1e-5)",
        *[f"F.group_norm({x}, {groups}, {gain}, {offset})"] * (x.size > x.shape[0]),
        f"F.instance_norm({x})",
        f"F.normalize({x}, dim={g.axis(x)}, eps=1e-3)",
        f"F.prelu({x}, {offset})",
    )


@step(5, ranks=SHAPED)
def product(g, x):
    batch = [g.pick(n, 1) if n > 1 else g.pick(1, 2) for n in x.shape[:-2]][g.pick(0, 0, 1, 4) :]
    count, rows = g.pick(1, 2, 5, 8), x.shape[-min(x.rank, 2)]
    return g.pick(
        f"{x} @ {g.like([*batch, x.shape[-1], count])}",
        f"{g.like([*batch, count, rows])} @ {x}",
        f"{x} @ {g.like(x.shape)}.mT",
    )


@step(3, ranks=(3, 4))
def attention(g, x):
    keys, width = g.pick(x.shape[-2], x.shape[-2], 3), x.shape[-1]
    k, v = (g.like([*x.shape[:-2], keys, width]) for _ in range(2))
    mask = f", {g.like([x.shape[-2], keys], 'booleans')} | (torch.arange({keys}) == 0)"
    forms = [f"F.scaled_dot_product_attention({x}, {k}, {v}{g.pick('', mask, ', is_causal=True')})"]
    if x.rank == 3:
        heads = f"layer(nn.MultiheadAttention, {width}, {_divisor(g, width)}, batch_first=True)"
        forms.append(f"{heads}({x}, {k}, {k})[0]")
    return g.choice(forms)


@step(2, ranks=(2, 3))
def recurrence(g, x):
    kind, options = g.pick("RNN", "GRU", "LSTM"), g.maybe(", bidirectional=True", 0.2)
    options += g.maybe(", bias=False", 0.2) + g.maybe(", proj_size=2", 0.3 * (kind == "LSTM"))
    cell = f"layer(nn.{kind}, {x.shape[-1]}, {g.pick(3, 4, 8)}{options})"
    return f"{cell}({x}[:3]){g.pick('[0]', '[0]', '[0][-1]', '[1][-1]')}"


@step(7, ANY)
def reshape(g, x):
    shape, left = [], x.size
    for _ in range(g.randint(0, 4)):
        shape.append(_divisor(g, left))
        left //= shape[-1]
    first = g.randrange(max(x.rank, 1))
    return g.pick(
        *[f"{x}.reshape({[*g.sample(shape, len(shape)), left]})"] * 2,
        f"{x}.flatten({first}, {g.pick(-1, first + 1)})",
        f"{x}.unsqueeze({g.randint(0, x.rank)})",
        f"{x}.squeeze()",
    )


@step(7, ANY, range(2, 7))
def permute(g, x):
    order = g.sample(range(x.rank), x.rank)
    return g.pick(f"{x}.permute({order})", f"{x}.transpose({order[0]}, {order[1]})")


@step(6, ANY, SHAPED)
def index(g, x):
    def part(n):
        start = g.randrange(n)
        span = f"{g.pick('', start)}:{g.pick('', g.randint(start + 1, n))}"
        return g.pick(":", ":", ":", span, span, f"{span}:{g.randint(2, 4)}", str(start))

    axis = g.randrange(x.rank)
    picks = g.choices(range(x.shape[axis]), k=g.randint(1, 7))
    return g.pick(
        *[f"{x}[{', '.join(map(part, x.shape))}]"] * 3,
        f"{x}[{':, ' * axis}{picks}]",
        f"{x}.chunk(2, {axis})[{g.pick(0, -1)}]",
    )


@step(4, ANY, SHAPED)
def rearrange(g, x):
    axis, factor = g.axis(x), g.pick(2, 2, 3)
    return g.pick(
        f"{x}.flip({g.axes(x)})",
        f"{x}.roll({g.pick(1, -2, 3)}, {axis})",
        f"{x}.repeat({g.several(x.rank, 1, 1, 1, 2, 3)})",
        f"{x}.repeat_interleave({factor}, {axis})",
        f"{x}.expand({[n if n > 1 else g.pick(1, 3) for n in x.shape]})",
        f"{x}.unfold({axis}, {factor}, {g.pick(1, 2)})",
        f"{x}.tril({g.pick(0, 1)})",
    )


@step(3, ranks=[4])
def shuffle(g, x):
    name = g.pick("pixel_shuffle", "pixel_unshuffle", "channel_shuffle")
    return g.pick(*[f"F.{name}({x}, {g.pick(2, 2, 3)})"] * 3, f"F.glu({x}, 1)")


@step(6, ANY, SHAPED)
def concatenate(g, x):
    axis = g.pick(g.randrange(x.rank), min(x.rank - 1, 1))
    shape = list(x.shape)
    shape[axis] = g.pick(shape[axis], shape[axis], 1, 3)
    parts = [x, *(g.like(shape, x.kind) for _ in range(g.pick(1, 1, 2)))]
    g.shuffle(parts)
    return f"torch.{g.pick('cat', 'cat', 'cat', 'stack')}([{', '.join(parts)}], {axis})"


@step(4, ranks=SHAPED)
def pad(g, x):
    amounts = g.several(2 * g.randint(1, min(x.rank, 3)), 0, 0, 1, 1, 2, 3, -1)
    mode = g.pick("", "", ", value=-1.5", ", 'reflect'", ", 'replicate'", ", 'circular'")
    if "circular" in mode and min(amounts) < 0 and min(x.shape) <= max(amounts):
        mode = ""  # PyTorch would wrap round what it has cropped, and return unwritten memory.
    return f"F.pad({x}, {amounts}{mode})"


@step(1, ranks=SHAPED)
def assign(g, x):
    axis = g.randrange(x.rank)
    size = math.ceil(x.shape[axis] / 2)
    patch = g.like([*x.shape[:axis], size, *x.shape[axis + 1 :]])
    # On a view that overlaps itself, as from unfold, PyTorch would write to every alias.
    return f"{x}.contiguous().slice_scatter({patch}, {axis}, {g.pick(f'0, {size}', 'step=2')})"


@step(1, ranks=SHAPED)
def gather(g, x):
    axis = g.randrange(x.rank)
    shape = g.pick([3], [*x.shape[:axis], 2, *x.shape[axis + 1 :]])
    indices = g.input("ints", shape, high=x.shape[axis] - 1)
    return f"{x}.{'index_select' if shape == [3] else 'gather'}({axis}, {indices})"


@step(8, ["ints"])
def embedding(g, x):
    return f"F.embedding({x}.clamp(0, 9), {g.stored('weight', 10, g.pick(1, 4, 8))})"
