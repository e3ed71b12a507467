import zipfile

import pytest

import tosaic
from tosaic.importers.formats import format_of

FOREIGN = {
    "empty.onnx": (b"", "is empty"),
    "model.h5": (b"\x89HDF\r\n\x1a\n", r"(?s)Keras.*model\.export\("),
    "saved_model.pb": (b"\x08\x01\x12", "TFLiteConverter"),
    "model.safetensors": (b'\x40\x01\0\0\0\0\0\0{"__metadata__"', "holds weights"),
    "pointer.tflite": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "page.onnx": (b"\n\n<!DOCTYPE html>", "is a web page"),
    "model.tflite.gz": (b"\x1f\x8b\x08", "is compressed"),
    "model.pte": (b"\x1c\0\0\0ET12", "ExecuTorch program"),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_a_foreign_file_is_named_for_what_it_is(tmp_path, name):
    content, cause = FOREIGN[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(tosaic.InvalidInput, match=cause):
        tosaic.check(tmp_path / name)


def test_a_keras_archive_is_not_taken_for_pytorchs(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("metadata.json", "{}")
    with pytest.raises(tosaic.InvalidInput, match="Keras"):
        tosaic.check(tmp_path / "model.keras")


def test_a_folder_is_no_model(tmp_path):
    with pytest.raises(tosaic.InvalidInput, match="is a folder"):
        tosaic.check(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("model.onnx", b"\x1c\0\0\0TFL3", "tflite"),
        ("model.bin", b"\x08\x0a\x12\x07pytorch", "onnx"),
        ("MODEL.ONNX", b"damaged", "onnx"),
    ],
)
def test_the_content_decides_and_then_the_suffix(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert format_of(tmp_path / name) == expected
