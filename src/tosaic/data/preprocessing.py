"""What the user has said about turning files into a model's inputs."""

import json
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Preprocessing:
    """Each field is the flag of the same name, and None if that was not given."""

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

    @property
    def states_pixel_scale(self) -> bool:
        return (self.pixel_max, self.mean, self.std) != (None, None, None)

    def to_json(self) -> str:
        return json.dumps({name: x for name, x in asdict(self).items() if x is not None})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Preprocessing":
        fields = json.loads(text)
        fields.update({name: tuple(x) for name, x in fields.items() if isinstance(x, list)})
        return cls(**fields)
