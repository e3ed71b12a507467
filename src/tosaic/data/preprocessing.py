"""What the user has said about turning files into a model's inputs."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from tosaic.errors import InvalidInput


@dataclass(frozen=True)
class Preprocessing:
    """Each field but the last two is the flag of the same name, and None if that was not given."""

    resize: tuple[int, ...] | None = None
    """The shorter side, or the height and width. The centre is then cropped to the input's size."""
    pixel_max: float | None = None
    """The value of white, on the scale that `mean` and `std` are given in."""
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    sample_rate: int | None = None
    """The model's, in hertz. Audio is resampled to it."""
    hop: int | None = None
    """The time steps from the start of one window to the next. By default, a window's length."""
    columns: tuple[str, ...] | None = None
    """Of a CSV file: names, numbers from 1, or ranges such as "2-7"."""
    of_arrays: bool | None = None
    """True if it prepared arrays for calibration. Otherwise arrays are taken to be prepared."""
    column_names: tuple[str, ...] | None = None
    """Those of the calibration data, in the order that the model took them."""

    def over(self, saved: "Preprocessing") -> "Preprocessing":
        """With a program's saved values for the flags that were not given."""
        return replace(saved, **self._given())

    @property
    def states_pixel_scale(self) -> bool:
        return (self.pixel_max, self.mean, self.std) != (None, None, None)

    def white(self) -> float:
        """The value of white for a float input."""
        if self.pixel_max is None and max(self.mean or [0]) > 1:
            raise InvalidInput(
                "--mean is over 1, but pixels are read as 0 to 1",
                "add --pixel-max 255, or divide --mean and --std by 255",
            )
        return self.pixel_max or 1

    def to_json(self) -> str:
        return json.dumps(self._given())

    @classmethod
    def from_json(cls, text: str | bytes) -> "Preprocessing":
        fields = json.loads(text)
        fields.update({name: tuple(x) for name, x in fields.items() if isinstance(x, list)})
        return cls(**fields)

    def _given(self) -> dict[str, Any]:
        return {name: x for name, x in asdict(self).items() if x is not None}
