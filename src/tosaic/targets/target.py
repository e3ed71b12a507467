"""What every target has."""

from collections.abc import Collection
from dataclasses import dataclass
from difflib import get_close_matches

from tosaic.errors import InvalidInput


@dataclass(frozen=True)
class Target:
    name: str
    floating: bool = False
    """Whether the graph computes in float32, rather than in quantised integers."""
    family: str | None = None
    """The NPU's family: "u55", "u65" or "u85". None for plain TOSA and for VGF."""

    def __str__(self) -> str:
        return self.name


def choose(what: str, name: object, known: Collection[str]) -> str:
    """The known spelling of `name`, whatever its case, or an error with the nearest ones."""
    spellings = {option.lower(): option for option in known}
    wanted = str(name).strip().lower()
    if wanted in spellings:
        return spellings[wanted]
    begun = [option for option in spellings if wanted and option.startswith(wanted)]
    nearest = [spellings[x] for x in begun or get_close_matches(wanted, spellings, cutoff=0.5)]
    fix = f"did you mean {' or '.join(nearest)}?" if nearest else f"use one of {', '.join(known)}"
    raise InvalidInput(f"there is no {what} named {name!r}", fix)
