"""What the results of the questions have in common."""

from dataclasses import asdict, dataclass
from typing import Any

from tosaic.report import strict_json


@dataclass(frozen=True, repr=False)
class Answer:
    """Prints as text for a terminal."""

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_json(self) -> str:
        return strict_json(self.as_dict(), indent=2)

    def __str__(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self)
