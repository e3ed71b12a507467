"""`tosaic run`"""

import io
import zipfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tosaic.cli.options import chosen_preprocessing
from tosaic.cli.result import Result
from tosaic.compiled import Program, load
from tosaic.data import Samples, slots_for
from tosaic.data.slot import Array
from tosaic.errors import InvalidInput
from tosaic.files import replace_files
from tosaic.ports.port import as_array
from tosaic.progress import track
from tosaic.questions.reference import tensors

VALUES_SHOWN = 12


def main(options: Namespace) -> Result:
    program = load(options.program)
    slots = slots_for(program.inputs)
    names = [port.name for port in program.returned]
    file: Path | None = options.output
    suffixes = (".npz", ".npy") if len(names) == 1 else (".npz",)
    if file and file.suffix.lower() not in suffixes:
        raise InvalidInput(
            f"{file} cannot hold the outputs {names}", f"end its name in {' or '.join(suffixes)}"
        )

    samples = Samples(options.data, slots, chosen_preprocessing(options), program.preprocessing)
    results = (dict(zip(names, y, strict=True)) for y in _results(program, samples))
    if file:
        rows = list(results)
        if ragged := [name for name in names if len({row[name].shape for row in rows}) > 1]:
            raise InvalidInput(
                f"the size of {ragged[0]} differs between samples, so {file} cannot stack them",
                "use --json in place of -o, or run one sample at a time",
            )
        _save(file, {name: np.stack([row[name] for row in rows]) for name in names})
        return Result(f"Saved in {file}", {"file": str(file), "inputs": samples.origins})

    lines, records = [], []
    for origin, outputs in zip(samples.origins, results, strict=True):
        lines += [origin, *(f"  {name}: {_summary(y)}" for name, y in outputs.items())]
        if options.json:
            records.append(
                {"input": origin, "outputs": {n: y.tolist() for n, y in outputs.items()}}
            )
    return Result("\n".join(lines), {"samples": records})


def _results(program: Program, samples: Samples) -> Iterator[list[Array]]:
    for inputs in track(samples, "Running"):
        if inputs is None:
            program.reset()
        else:
            yield [as_array(y) for y in tensors(program.run(*inputs))]


def _summary(y: Array) -> str:
    """A few values in full, or many by their shape and range; and a classifier's choice."""
    spell = "{:.4g}".format if y.dtype.kind == "f" else str
    if y.size <= VALUES_SHOWN:
        text = " ".join(map(spell, y.flat))
    else:
        text = f"shape {list(y.shape)}, from {spell(y.min())} to {spell(y.max())}"
    is_scores = y.dtype.kind == "f" and y.squeeze().ndim == 1 and y.size > 0
    return f"{text} (largest at {y.argmax()})" if is_scores else text


def _save(file: Path, outputs: dict[str, Array]) -> None:
    content = io.BytesIO()
    if file.suffix.lower() == ".npy":
        np.save(content, next(iter(outputs.values())))
    else:
        # np.savez would take an output named `file` or `allow_pickle` for its own argument.
        with zipfile.ZipFile(content, "w") as archive:
            for name, values in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, values)
    replace_files(file.parent, {file.name: content.getvalue()})
