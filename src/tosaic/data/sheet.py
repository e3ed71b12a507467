"""Finding the table of numbers in a CSV file, among its titles, header and notes."""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tosaic.data.numerals import is_number
from tosaic.data.text import read_text
from tosaic.errors import InvalidInput, TosaicWarning

_SEPARATORS = "\t;|, "
_ROWS_EXAMINED = 200
"""Enough to see past the longest preamble that a data logger writes."""
_TIME = re.compile(r"\d+[-:/.]\d+[-:/.]")
_SUMMARY = re.compile(r"((grand )?totals?|sum|average|mean):?", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def numeric_columns(self) -> tuple[int, ...]:
        if self.is_comment():
            return ()
        return tuple(column for column, cell in enumerate(self.cells) if is_number(cell))

    def is_comment(self) -> bool:
        """Starts with #, unlike a spreadsheet's errors, such as #N/A and #DIV/0!."""
        first = self.cells[0]
        return first.startswith("#") and first != "#N/A" and not first.endswith(("!", "?"))


@dataclass(frozen=True)
class Sheet:
    headers: list[Row]
    """Every row above the numbers, nearest first: units, names, titles."""
    body: list[Row]
    numeric_columns: tuple[int, ...]
    separator: str

    @staticmethod
    def read(path: Path) -> "Sheet":
        text = read_text(path)
        separator = max(_SEPARATORS, key=lambda separator: _fitness(text, separator))
        try:
            rows = list(_rows(text, separator))
        except csv.Error as error:
            raise InvalidInput(f"cannot read {path}: {error}", "save it as CSV again") from error

        numeric = _usual_columns(rows[:_ROWS_EXAMINED])
        if not numeric:
            raise InvalidInput(f"{path} holds no numbers", "save a row for each time step")
        start, body = _body(path, rows, set(numeric))
        headers = [_uncommented(row, separator) for row in reversed(rows[:start])]
        return Sheet(headers, body, numeric, separator)


def _rows(text: str, separator: str) -> Iterator[Row]:
    """Those that are not empty, without the spaces around cells or the empty cells at the end."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(reader.line_num, cells)


def _fitness(text: str, separator: str) -> tuple[int, bool, float]:
    """The right separator finds the most numbers. A comma or a space may also be part of a cell.

    csv.Sniffer looks for the most regular character, so titles and decimal commas mislead it.
    """
    try:
        rows = list(islice(_rows(text, separator), _ROWS_EXAMINED))
    except csv.Error:
        return 0, False, 0
    numbers = sum(len(row.numeric_columns()) for row in rows)
    return numbers, separator not in ", ", numbers / max(sum(len(row.cells) for row in rows), 1)


def _usual_columns(rows: Sequence[Row]) -> tuple[int, ...]:
    """The pattern of numeric columns that accounts for the most numbers."""
    numbers: Counter[tuple[int, ...]] = Counter({(): 0})
    for columns in map(Row.numeric_columns, rows):
        numbers[columns] += len(columns)
    return numbers.most_common(1)[0][0]


def _body(path: Path, rows: Sequence[Row], numeric: set[int]) -> tuple[int, list[Row]]:
    """Where the data starts, and its rows. Those with gaps stay, to be reported and not lost."""
    timed = 0 not in numeric and any(
        _TIME.match(row.cells[0]) and numeric <= {*row.numeric_columns()}
        for row in rows[:_ROWS_EXAMINED]
    )

    def numbers(row: Row) -> set[int]:
        is_setting = timed and row.cells[0][:1].isalpha()  # Such as "Rate,100".
        return set() if is_setting else numeric.intersection(row.numeric_columns())

    start = next(index for index, row in enumerate(rows) if numbers(row) == numeric)
    while start and numbers(rows[start - 1]):
        start -= 1
    start += _numbers_the_columns(path, rows[start : start + _ROWS_EXAMINED])
    body = [row for row in rows[start:] if not row.is_comment()]
    while body and (not numbers(body[-1]) or _ends_in_a_summary(body)):
        body.pop()
    return start, body


def _numbers_the_columns(path: Path, rows: Sequence[Row]) -> bool:
    """Whether the first row is the header 0, 1, 2… that pandas gives columns with no names."""
    first, *rest = rows
    names = [cell for cell in first.cells if cell]
    if not rest or names != [str(column) for column in range(len(names))]:
        return False
    fractions = any("." in cell or "," in cell for row in rest for cell in row.cells)
    if not first.cells[0] or (fractions and len(names) > 2):
        return True
    if fractions or len(names) > 2:
        message = f"line {first.line} of {path} is read as data; remove it if it is a header"
        warnings.warn(message, TosaicWarning, stacklevel=1)
    return False


def _ends_in_a_summary(rows: Sequence[Row]) -> bool:
    """A word that also starts another row is a label."""
    word = rows[-1].cells[0]
    return bool(_SUMMARY.fullmatch(word)) and sum(row.cells[0] == word for row in rows) == 1


def _uncommented(row: Row, separator: str) -> Row:
    """np.savetxt puts a # before its header."""
    first, *rest = row.cells
    if first == "#":
        return Row(row.line, rest) if separator == " " else row
    return Row(row.line, [first.lstrip("# "), *rest])
