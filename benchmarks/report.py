"""Writes the tables and the chart of docs/benchmarks.md from the result files."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean, geometric_mean

from benchmarks import chart, results
from benchmarks.environments import COMPILERS
from benchmarks.results import Row, Rows
from benchmarks.systems import SYSTEMS

Suite = dict[str, Rows]  # By compiler.

RATIOS = {
    "Cycles": "cycles",
    "SRAM": "sram_bytes",
    "Constants": "constant_bytes",
    "Compile time": "compile_cpu_seconds",
}
GENERATED = re.compile(r"(<!-- table: (?P<name>[\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def write(folder: Path, page: Path) -> None:
    """Fill each `<!-- table: NAME -->` block of `page`, and draw the chart beside it."""
    suite = read(folder)
    tables = {
        "summary": summary(suite),
        "cycles": by_case(suite, lambda r: f"{r['cycles']:,} ({distance(r):.1f}×)"),
        "memory": by_case(
            suite, lambda r: f"{r['sram_bytes'] / 1024:,.0f} / {r['constant_bytes'] / 1024:,.0f}"
        ),
        "accuracy": by_case(suite, lambda r: f"{r['sqnr_db']:.1f}"),
        "compile-time": by_case(suite, lambda r: f"{r['compile_cpu_seconds']:.1f}"),
        "scaling": scaling(results.read(folder, "scaling")),
        "pretrained": pretrained(results.read(folder, "pretrained")),
        "acceptance": summary(read(folder / "acceptance")),
        "acceptance-contiguous": summary(read(folder / "acceptance" / "contiguous")),
    }
    text = page.read_text(encoding="utf-8")
    text = GENERATED.sub(lambda block: block[1] + tables[block["name"]] + block[3], text)
    page.write_text(text, encoding="utf-8")
    distances = {
        COMPILERS[name].title: {key: distance(row) for key, row in rows.items() if whole(row)}
        for name, rows in suite.items()
    }
    drawing = chart.draw(cases(suite), [system.npu for system in SYSTEMS], distances)
    page.with_suffix(".svg").write_text(drawing, encoding="utf-8")


def read(folder: Path) -> Suite:
    return {name: results.read(folder, name) for name in COMPILERS}


def whole(row: Row) -> bool:
    return bool(row["status"] == "whole")


def distance(row: Row) -> float:
    return float(row["cycles"] / row["limit_cycles"])


def cases(suite: Suite) -> list[str]:
    return list(dict.fromkeys(case for rows in suite.values() for case, _ in rows))


def table(header: list[str], rows: Iterable[list[str]], labels: int) -> str:
    """Markdown, with figures aligned right after the first `labels` columns."""
    rule = ["---"] * labels + ["---:"] * (len(header) - labels)
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, rule, *rows])


def by_case(suite: Suite, figure: Callable[[Row], str]) -> str:
    def cell(row: Row | None) -> str:
        if row is None:
            return "not measured"
        return figure(row) if whole(row) else str(row["status"])

    keys = [(case, system.npu) for system in SYSTEMS for case in cases(suite)]
    header = ["Model", "NPU", *(COMPILERS[name].title for name in suite)]
    lines = [[*key, *(cell(rows.get(key)) for rows in suite.values())] for key in keys]
    return table(header, lines, labels=2)


def summary(suite: Suite) -> str:
    """Each compiler against ExecuTorch, over the cases that both compile whole."""
    baseline = {key: row for key, row in suite["executorch"].items() if whole(row)}
    lines = []
    for name, rows in suite.items():
        pairs = [
            (row, baseline[key]) for key, row in rows.items() if key in baseline and whole(row)
        ]
        if not pairs:
            continue
        ratios = [[ours[key] / theirs[key] for ours, theirs in pairs] for key in RATIOS.values()]
        lines.append(
            [
                COMPILERS[name].title,
                f"{sum(map(whole, rows.values()))} of {len(rows)}",
                *(f"{geometric_mean(column):.2f}×" for column in ratios),
                f"{max(ours['cycles'] / theirs['cycles'] for ours, theirs in pairs):.2f}×",
                f"{fmean(ours['sqnr_db'] - theirs['sqnr_db'] for ours, theirs in pairs):+.1f} dB",
            ]
        )
    return table(["Compiler", "Whole", *RATIOS, "Cycles, worst case", "SQNR"], lines, labels=1)


def scaling(rows: Rows) -> str:
    lines = []
    for key, row in rows.items():
        (few, many), (short, long) = row["sizes"], row["cpu_seconds"]
        lines.append([*key, f"{few} → {many}", f"{short:.2f} → {long:.2f}", f"{long / short:.1f}×"])
    return table(["What grows", "NPU", "Size", "CPU seconds", "Ratio"], lines, labels=2)


def pretrained(rows: Rows) -> str:
    lines = [
        [*case.split(": "), f"{row['cycles']:,}", f"{row['sqnr_db']:.1f}", row["agreement"]]
        for (case, _), row in rows.items()
    ]
    return table(["Model", "Options", "Cycles", "SQNR", "Agreement"], lines, labels=2)
