"""Fills docs/operators.md's table from trial compiles: python -m tests.support.operator_table"""

import warnings
from pathlib import Path

import tosaic
from tests.support.operator_cases import FAMILIES, prepared

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
MARK = "<!-- tests/support/operator_table.py writes everything below. -->\n"
TARGETS = {
    "FP": "TOSA-1.0+FP",
    "INT": "TOSA-1.0+INT",
    "U55": "ethos-u55-128",
    "U65": "ethos-u65-256",
    "U85": "ethos-u85-256",
}


def verdict(name, target):
    """Any error other than a refusal is a fault, and stops the script."""
    exported, samples, *_ = prepared(name)
    try:
        for precision in ["float32"] if target.endswith("FP") else ["int8", "int16"]:
            tosaic.compile(exported, target=target, precision=precision, calibration=samples)
    except tosaic.Unsupported:
        return "**no**"
    return "yes"


def lines():
    for family, cases in FAMILIES.items():
        yield f"\n### {family}\n"
        yield f"| Case | {' | '.join(TARGETS)} |"
        yield "| --- " * (1 + len(TARGETS)) + "|"
        for name in cases:
            yield f"| {name} | {' | '.join(verdict(name, t) for t in TARGETS.values())} |"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    prose, _, _ = PAGE.read_text("utf-8").partition(MARK)
    PAGE.write_text(prose + MARK + "\n".join(lines()) + "\n", "utf-8")
