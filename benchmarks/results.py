"""The result files: one JSON object on each line, one line for each case and target."""

import json
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "results"

Row = dict[str, Any]
Rows = dict[tuple[str, str], Row]


def read(folder: Path, name: str) -> Rows:
    """The rows by case and target; none if `name` has not been measured."""
    path = folder / f"{name}.jsonl"
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {(row["case"], row["target"]): row for row in rows}


def record(folder: Path, name: str, row: Row) -> None:
    """Add `row`, in place of any earlier one for its case and target."""
    rows = read(folder, name) | {(row["case"], row["target"]): row}
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{name}.draft"
    draft.write_text("".join(json.dumps(kept) + "\n" for kept in rows.values()))
    draft.replace(folder / f"{name}.jsonl")
