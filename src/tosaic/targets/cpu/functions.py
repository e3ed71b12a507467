"""Elementary functions, from primitives alone: C libraries differ in the last bit, and these don't.

Each reduces its argument to a short interval, and sums a Taylor series there.
"""

import math
from collections.abc import Callable, Sequence

from tosaic.targets.cpu.expressions import Expr, as_integer, clamp, equal, literal, make, select

_MANTISSA = 1 << 23
_LN2 = (0.693359375, math.log(2) - 0.693359375)
_HALF_PI = (1.5703125, 2029 / 2**22, math.pi / 2 - 1.5703125 - 2029 / 2**22)
"""Both in parts of few bits, whose multiples are exact (Cody and Waite, 1980)."""
_LARGEST, _LEAST_NORMAL = (2 - 2.0**-23) * 2.0**127, 2.0**-126


def floor(x: Expr) -> Expr:
    return make("floor", x) if x.real else x


def ceil(x: Expr) -> Expr:
    return -floor(-x)


def nearest(x: Expr) -> Expr:
    """Ties go to the even neighbour."""
    return make("round", x)


def absolute(x: Expr) -> Expr:
    return make("abs", x) if x.real else select(x < 0, -x, x)


def exp(x: Expr) -> Expr:
    bounded = clamp(x, -105, 89)
    twos = nearest(bounded * (1 / math.log(2)))
    series = _polynomial(_less(bounded, twos, _LN2), [1 / math.factorial(n) for n in range(8)])
    half = floor(twos * 0.5)  # In two factors, each power of two is a normal number.
    return select(equal(x, x), series * _two_to(half) * _two_to(twos - half), x)


def log(x: Expr) -> Expr:
    tiny = x < _LEAST_NORMAL
    normal = clamp(select(tiny, x * float(_MANTISSA), x), _LEAST_NORMAL, _LARGEST)
    bits = make("to_bits", normal, real=False, low=0)
    twos = (bits + round((2 - math.sqrt(2)) * _MANTISSA)) // _MANTISSA - 127
    mantissa = make("from_bits", bits - twos * _MANTISSA, real=True)  # Within √2 of 1, as a factor.
    s = (mantissa - 1) / (mantissa + 1)
    series = s * _polynomial(s * s, [2 / n for n in range(1, 11, 2)])
    finite = series + (twos - tiny * 23) * math.log(2)
    outside = select(equal(x, 0), -math.inf, math.nan)
    return select(x > 0, select(x > _LARGEST, x, finite), outside)


def sin(x: Expr, quarter_turns: int = 0) -> Expr:
    turns = nearest(x * (2 / math.pi))
    r = _less(x, turns, _HALF_PI)
    quadrant = (turns + quarter_turns) - floor((turns + quarter_turns) * 0.25) * 4
    sine = r * _polynomial(r * r, [(-1) ** n / math.factorial(2 * n + 1) for n in range(5)])
    cosine = _polynomial(r * r, [(-1) ** n / math.factorial(2 * n) for n in range(6)])
    value = select(equal(absolute(quadrant - 2), 1), cosine, sine)
    return select(quadrant >= 2, -value, value)


def tanh(x: Expr) -> Expr:
    near_zero = x * _polynomial(x * x, [1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return select(absolute(x) < 0.25, near_zero, 1 - 2 / (exp(x * 2) + 1))


def erf(x: Expr) -> Expr:
    """Away from zero, formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7."""
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(6)]
    t = 1 / (absolute(x) * 0.3275911 + 1)
    tail = t * _polynomial(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    far = 1 - tail * exp(-(x * x))
    return select(absolute(x) < 0.5, x * _polynomial(x * x, terms), select(x < 0, -far, far))


def power(base: Expr, exponent: Expr) -> Expr:
    return select(equal(exponent, 0), 1, exp(exponent * log(base)))


FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "ABS": absolute,
    "CEIL": ceil,
    "COS": lambda x: sin(x, 1),
    "ERF": erf,
    "EXP": exp,
    "FLOOR": floor,
    "LOG": log,
    "RECIPROCAL": lambda x: 1 / x,
    "RSQRT": lambda x: 1 / make("sqrt", x),
    "SIGMOID": lambda x: 1 / (exp(-x) + 1),
    "SIN": sin,
    "TANH": tanh,
}


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = literal(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def _less(x: Expr, count: Expr, parts: Sequence[float]) -> Expr:
    for part in parts:
        x = x - count * part
    return x


def _two_to(whole: Expr) -> Expr:
    return make("from_bits", (as_integer(whole, -126, 127) + 127) * _MANTISSA, real=True)
