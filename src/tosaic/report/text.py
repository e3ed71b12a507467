"""The report as a few lines for a terminal."""

from collections.abc import Iterator, Sequence

from tosaic.report.figures import Figures, Layer
from tosaic.report.reading import decibels, duration, layer_name, memories, size, worst_first

LAYERS_SHOWN = 5


def as_text(report: Figures) -> str:
    sections = (
        [f"{report.target}, {report.precision}", *_columns(list(_totals(report)))],
        _worst_layers(report),
        [f"note: {note}" for note in report.notes],
        [f"warning: {warning}" for warning in report.warnings],
    )
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _totals(report: Figures) -> Iterator[tuple[str, str, str]]:
    if report.cycles is not None:
        yield "Cycles", f"{report.cycles:,}", "Vela's estimate"
    if report.seconds is not None:
        yield "Time", duration(report.seconds), "at the system's clock"
    if report.macs is not None:
        yield "MACs", f"{report.macs:,}", ""
    for memory in memories(report):
        yield memory.name, size(memory.used), memory.remark
    for name, ratio in report.sqnr_db.items():
        yield "SQNR", decibels(ratio), f"of {name}, against the float model"
    if report.host_ops:
        yield "On the CPU", str(len(report.host_ops)), ", ".join(dict.fromkeys(report.host_ops))


def _worst_layers(report: Figures) -> list[str]:
    ranked = (report.layers[index] for index in worst_first(report.layers))
    worst = [layer for layer in ranked if layer.error_share or layer.cycles]
    if not worst:
        return []

    def cells(layer: Layer) -> tuple[str, ...]:
        error = [f"{layer.error_share:.0%} of the error"] if worst[0].error_share else []
        cycles = [f"{layer.cycles:,} cycles"] if report.cycles is not None else []
        return layer_name(layer), *error, *cycles, layer.advice

    return ["Worst layers", *_columns([cells(layer) for layer in worst[:LAYERS_SHOWN]])]


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligns rows that each hold a label, some figures and a remark."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            ["", label.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), remark]
        ).rstrip()
        for label, *figures, remark in rows
    ]
