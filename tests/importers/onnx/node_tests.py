"""Runs the node tests that come with the onnx package, on the float target.

    python -m tests.importers.onnx.node_tests [PATTERN]

A test passes sizes, axes and weights as inputs. Where the model as it stands is refused because
one must be constant, it is tried again with those stored, as an exporter would have them.
"""

import re
import sys
import tempfile
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, numpy_helper

import tosaic

FOLDER = Path(onnx.__file__).parent / "backend" / "test" / "data"
SUPPORTED = {
    getattr(TensorProto, name)
    for name in [
        "BOOL",
        "FLOAT16",
        "FLOAT",
        "DOUBLE",
        "INT8",
        "INT16",
        "INT32",
        "INT64",
        "UINT8",
        "UINT16",
    ]
}
REFUSALS = (tosaic.Unsupported, tosaic.InvalidInput)


def cases(suite="node"):
    return sorted(path.parent for path in (FOLDER / suite).glob("*/model.onnx"))


def is_in_scope(model):
    """Whether every port is a tensor of a supported type, with a static shape that is not empty."""
    tensors = [x.type.tensor_type for x in [*model.graph.input, *model.graph.output]]
    return all(
        x.elem_type in SUPPORTED and x.HasField("shape") and all(n.dim_value for n in x.shape.dim)
        for x in tensors
    )


def _arrays(case, side):
    paths = sorted(case.glob(f"test_data_set_0/{side}_*.pb"), key=lambda x: (len(x.name), x.name))
    return [numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]


def _run(model, inputs):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        onnx.save(model, path := Path(folder) / "model.onnx")
        program = tosaic.compile(path, target="TOSA-1.0+FP")
        results = program.run(*(torch.tensor(x) for x in inputs.values()))
    return [y.numpy() for y in (results if isinstance(results, tuple) else [results])]


def _run_storing(model, inputs):
    """Stores no input; the integers after the first; all after the first; and then all."""
    for first, kinds in ((0, ""), (1, "i"), (1, "biuf"), (0, "biuf")):
        for name, x in list(inputs.items())[first:]:
            if x.dtype.kind in kinds:
                model.graph.initializer.append(numpy_helper.from_array(inputs.pop(name), name))
        try:
            return _run(model, inputs)
        except tosaic.Unsupported as error:
            if "must be constant" not in str(refusal := error):
                raise
    raise refusal


def outcome(case):
    """ "right", "right once stored", "refused", "wrong" or "out of scope", with any detail."""
    model = onnx.load(case / "model.onnx")
    if not is_in_scope(model):
        with suppress(tosaic.InvalidInput):  # Anything else that this raises is a crash.
            tosaic.check(case / "model.onnx", target="TOSA-1.0+FP")
        return "out of scope", ""
    stored = {x.name for x in model.graph.initializer}
    names = [x.name for x in model.graph.input if x.name not in stored]
    inputs = dict(zip(names, _arrays(case, "input"), strict=True))
    try:
        results = _run_storing(model, inputs)
    except REFUSALS as error:
        return "refused", " ".join(str(error).split())
    for actual, expected in zip(results, _arrays(case, "output"), strict=True):
        if re.search("qlinearmatmul_.D_int8", case.name):
            # Their stored results wrap, where the standard and ONNX Runtime saturate.
            expected = np.where((actual == -128) & (expected > 0), actual, expected)
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return "wrong", f"{actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
        if expected.dtype.kind == "f":
            # The standard's own tolerance, and float32's rounding where terms cancel.
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            floor = 1e-7 + largest * max(1e-6, np.finfo(expected.dtype).eps)
            same = np.allclose(actual, expected, rtol=1e-3, atol=floor, equal_nan=True)
        else:
            same = np.array_equal(actual, expected)
        if not same:
            return "wrong", f"{actual.flatten()[:8]}, not {expected.flatten()[:8]}"
    return "right" if len(inputs) == len(names) else "right once stored", ""


def main(pattern="", suite="node"):
    found = defaultdict(list)
    for case in cases(suite):
        if re.search(pattern, case.name):
            try:
                verdict, detail = outcome(case)
            except Exception as error:
                verdict, detail = "crashed", repr(error)
            found[verdict].append(case.name)
            if detail:
                print(verdict, case.name, detail, flush=True)
    print({verdict: len(names) for verdict, names in found.items()})
    return bool(found["wrong"] or found["crashed"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
