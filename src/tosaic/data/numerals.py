"""Numbers as spreadsheets write them, with either decimal mark and with digits in groups."""

import math
import re
from collections.abc import Iterable


def _numeral(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{grouping}'\u2019\s]\d{{3}})+|\d+)"
    digits = rf"(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+−]?\d+)?"
    return re.compile(rf"[-+−]?(?:{digits}|nan|inf|infinity)", re.IGNORECASE)


_NUMERAL = {".": _numeral(".", ","), ",": _numeral(",", ".")}
_IGNORED = {mark: re.compile(rf"[{other}'\u2019\s]") for mark, other in (".,", ",.")}


def is_number(cell: str) -> bool:
    return not cell.endswith(",") and any(form.fullmatch(cell) for form in _NUMERAL.values())


def decimal_mark(cells: Iterable[str]) -> str | None:
    """That of the first cell that only one mark can read, unlike 12, 1.234 or 1,234."""
    for cell in cells:
        if len(marks := [mark for mark, form in _NUMERAL.items() if form.fullmatch(cell)]) == 1:
            return marks[0]
    return None


def value(cell: str, mark: str) -> float:
    """NaN if the cell is no number with this decimal mark."""
    if not _NUMERAL[mark].fullmatch(cell):
        return math.nan
    return float(_IGNORED[mark].sub("", cell).replace(",", ".").replace("−", "-"))
