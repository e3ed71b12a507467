"""`tosaic run`"""

import io
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tosaic.cli.data import Samples, Slot
from tosaic.cli.data.slot import Array
from tosaic.cli.options import chosen_pixels
from tosaic.cli.ports import fed
from tosaic.cli.result import Result
from tosaic.errors import InvalidInput
from tosaic.files import replace_files
from tosaic.program import Port, load
from tosaic.progress import track

VALUES_SHOWN = 12


def main(options: Namespace) -> Result:
    program = load(options.program)
    slots = [
        fed(Slot(port.name, tuple(port.shape), getattr(torch, port.torch_dtype)), port.camera)
        for port in _in_model_order(program.inputs)
    ]
    names = [port.name for port in _in_model_order(program.outputs)]
    file: Path | None = options.output
    suffixes = (".npz", ".npy") if len(names) == 1 else (".npz",)
    if file and file.suffix.lower() not in suffixes:
        raise InvalidInput(
            f"{file} cannot hold the outputs {names}", f"end its name in {' or '.join(suffixes)}"
        )

    samples = Samples(options.data, slots, chosen_pixels(options))
    results = (
        dict(zip(names, _arrays(program.run(*inputs)), strict=True))
        for inputs in track(samples, "Running")
    )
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


def _in_model_order(ports: Iterable[Port]) -> list[Port]:
    return sorted(ports, key=lambda port: port.index)


def _arrays(result: object) -> list[Array]:
    tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
    return [(y.float() if y.dtype is torch.bfloat16 else y).numpy() for y in tensors]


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
        np.savez(content, **outputs)
    replace_files(file.parent, {file.name: content.getvalue()})
