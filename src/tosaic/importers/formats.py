"""Tells a model file's format from its first bytes, and names the ones that cannot be compiled."""

import re
from pathlib import Path
from typing import Literal

from tosaic.errors import InvalidInput

Format = Literal["pytorch", "onnx", "tflite"]

_SUFFIXES: dict[str, Format] = {".onnx": "onnx", ".tflite": "tflite", ".lite": "tflite"}
_HEAD_BYTES = 64
_SIGNATURES: dict[bytes, Format] = {
    rb"....TFL3": "tflite",
    rb"PK\x03\x04": "pytorch",
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]": "onnx",  # ir_version, and the field after it.
}

_KERAS = (
    "is a Keras or TensorFlow model",
    "in Keras 3, call model.export('model.tflite', format='litert') or "
    "model.export('model.onnx', format='onnx'); for a SavedModel, write the bytes of "
    "tf.lite.TFLiteConverter.from_saved_model(folder).convert() to model.tflite",
)
_WEIGHTS = (
    "holds weights, and not the network that uses them",
    "load them into the model, and compile the module or its export",
)
_FOREIGN = {
    rb"\Z": ("is empty", "export or download the model again"),
    rb"\x89HDF": _KERAS,
    rb"PK\x03\x04.{26}(metadata|config)\.json": _KERAS,
    rb'GGUF|\x93NUMPY|....\0\0\0\0\{"': _WEIGHTS,  # The last is safetensors.
    rb"version https://git-lfs": ("is a Git LFS pointer to the model", "run git lfs pull"),
    rb"(?i)\s*<(!doctype|html)": ("is a web page", "download the raw file, not its page"),
    rb"\x1f\x8b|\xfd7zXZ|BZh|7z\xbc\xaf": ("is compressed", "unpack it first"),
    rb"....ET\d\d": ("is an ExecuTorch program", "give the model that it was compiled from"),
    rb"....TOSA": ("is a TOSA graph", "give the model that it was compiled from"),
    rb"....ORTM": ("is in ONNX Runtime's own format", "give the .onnx file that it was made from"),
}


def format_of(path: Path) -> Format:
    """The content decides, then the suffix, so that a damaged file gets its own format's error."""
    if path.name == "saved_model.pb" or (path / "saved_model.pb").is_file():
        raise _foreign(path, *_KERAS)
    if path.is_dir():
        raise _foreign(path, "is a folder", "give the model's file")
    if not path.is_file():
        raise InvalidInput(f"there is no file {path}", "check the path")
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}", "check its mode") from None
    for signature, refusal in _FOREIGN.items():
        if re.match(signature, head, re.DOTALL):
            raise _foreign(path, *refusal)
    found = (kind for start, kind in _SIGNATURES.items() if re.match(start, head, re.DOTALL))
    return next(found, _SUFFIXES.get(path.suffix.lower(), "pytorch"))


def _foreign(path: Path, what: str, fix: str) -> InvalidInput:
    return InvalidInput(f"{path} {what}", fix)
