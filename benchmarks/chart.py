"""Draws each case's distance from the limit, as a dot plot in SVG."""

from html import escape
from itertools import product
from math import ceil, log2

Distances = dict[tuple[str, str], float]  # By case and NPU.

COLOURS = ["#0072b2", "#d55e00", "#7f7f7f"]  # Distinct to colour-blind readers.
LEFT, TOP, PANEL, GAP, ROW, BOTTOM = 130, 96, 240, 30, 32, 52


def text(x: float, y: float, words: str, anchor: str = "middle", weight: str = "normal") -> str:
    style = f'text-anchor="{anchor}" font-weight="{weight}"'
    return f'<text x="{x:.0f}" y="{y + 4:.0f}" {style}>{escape(words)}</text>'


def dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{colour}"/>'


def draw(cases: list[str], npus: list[str], series: dict[str, Distances]) -> str:
    width, floor = LEFT + len(npus) * (PANEL + GAP), TOP + len(cases) * ROW
    octaves = [log2(distance) for points in series.values() for distance in points.values()]
    low, high = min([0, *octaves]) - 0.2, ceil(max([1, *octaves]))

    def x(panel: int, octave: float) -> float:
        return LEFT + panel * (PANEL + GAP) + PANEL * (octave - low) / (high - low)

    def y(row: int) -> float:
        return TOP + (row + 0.5) * ROW

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {floor + BOTTOM}"'
        ' font-family="system-ui, sans-serif" font-size="13" fill="#24292f">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(LEFT, 20, "Vela's estimated cycles over the limit: left is faster", "start", "bold"),
        text(
            (LEFT + width - GAP) / 2, floor + 36, "No dot: not wholly on the NPU, or not measured"
        ),
    ]
    for row, case in enumerate(cases):
        if row % 2 == 0:
            parts.append(
                f'<rect y="{TOP + row * ROW}" width="100%" height="{ROW}" fill="#f6f8fa"/>'
            )
        parts.append(text(LEFT - 12, y(row), case, "end"))
    for panel, npu in enumerate(npus):
        parts.append(text(x(panel, (low + high) / 2), TOP - 16, npu, weight="bold"))
        for octave in range(ceil(low), high + 1):
            at, stroke = x(panel, octave), "#d8dee4" if octave else "#57606a"
            parts.append(f'<path d="M{at:.1f} {TOP}V{floor}" stroke="{stroke}"/>')
            parts.append(text(at, floor + 14, f"{2**octave:g}×"))
    for lane, ((title, points), colour) in enumerate(zip(series.items(), COLOURS, strict=True)):
        key = LEFT + 4 + lane * 130
        parts += [dot(key, 46, colour), text(key + 10, 46, title, "start")]
        offset = 6 * (lane - (len(series) - 1) / 2)  # Equal results must not hide each other.
        parts += [
            dot(x(panel, log2(points[case, npu])), y(row) + offset, colour)
            for (row, case), (panel, npu) in product(enumerate(cases), enumerate(npus))
            if (case, npu) in points
        ]
    return "\n".join([*parts, "</svg>\n"])
