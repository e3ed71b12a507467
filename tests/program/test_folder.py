"""Which manifests a save may replace."""

import pytest

from tosaic import InvalidInput
from tosaic.program.folder import SavedFolder, write_folder

REPORTS = {"report.json": b"{}", "report.html": b"<p>"}

FOREIGN = {
    "web_app": b'{"name": "my web app"}',
    "same_keys": b'{"format": "esm", "target": "es2020"}',
    "list": b"[]",
    "same_start": b'{"format": 1, "suite": "mine"}',
    "comments": b'// settings\n{"name": "mine"}',
    "trailing_comma": b'{"name": "mine",}',
    "template": b'{"format": {{ format }}}',
    "utf_16": '{"name": "mine"}'.encode("utf-16"),
    "binary": bytes(range(256)),
    "deeply_nested": b"[" * 100_000,
}
DAMAGE = {
    "none": lambda data: data,
    "edited": lambda data: data.replace(b"vgf", b"vgg"),
    "cut_short": lambda data: data[:50],
    "cut_in_the_first_key": lambda data: data[:8],
    "empty": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "merge_conflict": lambda data: data.replace(b'  "checksum"', b'<<<<<<< HEAD\r\n  "checksum"'),
}


def save(folder, model):
    write_folder(folder, {"target": "vgf"}, {"model.tosa": model, **REPORTS})


def assert_kept(folder, content):
    (folder / "manifest.json").write_bytes(content)
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    with pytest.raises(InvalidInput, match=r"manifest\.json is another program's"):
        save(folder, b"new")
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before


@pytest.mark.parametrize("beside_a_save", [False, True])
@pytest.mark.parametrize("name", FOREIGN)
def test_another_programs_manifest_is_kept(tmp_path, name, beside_a_save):
    if beside_a_save:
        save(tmp_path, b"old")
    assert_kept(tmp_path, FOREIGN[name])


@pytest.mark.parametrize("content", [b"", b'{"format": 1, "tar'])
def test_a_damaged_manifest_with_nothing_beside_it_is_kept(tmp_path, content):
    assert_kept(tmp_path, content)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_save_is_replaced(tmp_path, damage):
    save(tmp_path, b"old")
    manifest = tmp_path / "manifest.json"
    manifest.write_bytes(DAMAGE[damage](manifest.read_bytes()))
    save(tmp_path, b"new")
    assert SavedFolder(tmp_path).read("model.tosa") == b"new"
