import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.data.files import assert_holds, read, takes, write
from tosaic import InvalidInput, TosaicWarning
from tosaic.data import Preprocessing, Samples, Slot, images, npy, samples, text

BYTES = np.random.default_rng(0).integers(0, 256, (4, 3, 6, 8), dtype=np.uint8)
CLEAN = BYTES.astype(np.float32) / 255
RGB, GREY = Image.fromarray(BYTES[0].transpose(1, 2, 0)), Image.fromarray(BYTES[0, 0])
TOKENS = [Slot("ids", (1, 5), torch.int64), Slot("mask", (1, 5), torch.bool)]
IDS = np.arange(15).reshape(3, 5)


NHWC = CLEAN.transpose(0, 2, 3, 1)
ARRAYS = {
    "stacked": ("a.npy", CLEAN, {}),
    "with_batch_axis": ("a.npy", CLEAN[:, None], {}),
    "float64": ("a.npy", BYTES / 255, {}),
    "big_endian": ("a.npy", CLEAN.astype(">f4"), {}),
    "fortran": ("a.npy", np.asfortranarray(CLEAN), {}),
    "channels_last": ("a.npy", NHWC, {}),
    "channels_last_fortran": ("a.npy", np.asfortranarray(NHWC[:, None]), {}),
    "uint8": ("a.npy", BYTES, {"pixel_max": 1}),
    "uint16": ("a.npy", BYTES.astype(np.uint16) * 257, {"pixel_max": 1}),
    "uint8_with_std": ("a.npy", BYTES, {"pixel_max": 255, "std": (255,)}),
    "floats_on_the_stated_scale": ("a.npy", CLEAN, {"pixel_max": 1}),
    "int64_on_the_stated_scale": ("a.npy", BYTES.astype(int), {"pixel_max": 255, "std": (255,)}),
    "appended": ("a.npy", [CLEAN[0], NHWC[1:3], np.asfortranarray(BYTES[3:] / 255)], {}),
    "upper_case_key": ("a.npz", {"X": CLEAN, "X_test": CLEAN * 2}, {}),
    "upper_case": ("A.NPY", CLEAN, {}),
    "named": ("a.npz", {"x": CLEAN, "x_test": CLEAN * 2}, {}),
    "positional": ("A.NPZ", {"arr_0": np.asfortranarray(CLEAN)}, {}),
    "beside_labels": ("a.npz", {"labels": np.arange(4), "images": NHWC}, {}),
}


@pytest.mark.parametrize("batch", [1, 2, 4])
@pytest.mark.parametrize("case", ARRAYS)
def test_arrays_as_people_save_them(case, batch):
    name, content, flags = ARRAYS[case]
    slot = Slot("x", (batch, 3, 6, 8), torch.float32)
    assert_holds(*read(write(name, content), [slot], **flags), CLEAN)


@pytest.mark.parametrize(
    ("wanted", "stored", "count"),
    [
        ((1, 3, 6, 8), (3, 6, 8), 1),
        ((1, 1, 8, 8), (8, 8), 1),
        ((1, 1, 8, 8), (8, 8, 8), 8),
        ((1, 3, 3, 3), (2, 3, 3, 3), 2),
        ((2, 5), (3, 2, 5), 3),
        ((2, 1, 4), (3, 2, 1, 4), 3),
        ((3, 6, 8), (2, 3, 6, 8), 2),
        ((5,), (3, 5), 3),
        ((), (3,), 3),
        ((), (), 1),
    ],
)
def test_samples_are_found_with_or_without_axes_of_one(wanted, stored, count):
    values = np.random.default_rng(0).random(stored)
    (actual,) = read(write("a.npy", values), [Slot("x", wanted, torch.float32)])
    assert len(actual) == count
    assert_holds(actual, values)


@pytest.mark.parametrize("keys", [("ids", "mask"), ("IDS", "Mask"), ("arr_0", "arr_1")])
def test_several_inputs(keys):
    path = write("a.npz", {keys[1]: IDS % 2, keys[0]: IDS.astype(np.float32)})
    ids, mask = read(path, TOKENS)
    assert_holds(ids, IDS)
    assert_holds(mask * 1, IDS % 2)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("wanted", [(3, 20), (6, 20), (20, 6)])
def test_signals_with_their_channels_at_the_other_end(wanted, batch):
    values = np.random.default_rng(0).random((4, *wanted))
    assert_holds(*read(write("a.npy", values.swapaxes(1, 2)), takes(batch, *wanted)), values)


def test_pixel_max_leaves_other_inputs_alone():
    slots = [Slot("x", (1, 3, 6, 8), torch.float32), Slot("depth", (1, 1, 6, 8), torch.float32)]
    path = write("a.npz", {"x": BYTES, "depth": CLEAN[:, 0] * 50})
    x, depth = read(path, slots, pixel_max=1)
    assert_holds(x, CLEAN)
    assert_holds(depth, CLEAN[:, 0] * 50)


def test_links_to_folders_are_followed_once():
    write("d/b/1.npy", CLEAN[1])
    write("elsewhere/0.npy", CLEAN[0])
    write("beside/unrelated.npy", CLEAN[2])
    links = {
        "d/a": "elsewhere",
        "d/a_copy_of_b": "d/b",
        "d/c": "elsewhere",
        "d/b/loop": "d",
        "d/b/above": ".",
        "elsewhere/back": "d",
        "root": "d",
    }
    for link, target in links.items():
        Path(link).symlink_to(Path(target).absolute())
    assert_holds(*read("root"), CLEAN[:2])
    assert Samples(Path("d"), takes(1, 3, 6, 8), Preprocessing()).origins == [
        "d/a/0.npy",
        "d/b/1.npy",
    ]


@pytest.mark.parametrize("target", ["unmounted", "cats"])
def test_a_broken_link_is_skipped_with_a_warning(target):
    write("d/dogs/1.npy", CLEAN)
    Path("d/cats").symlink_to(target)
    with pytest.warns(TosaicWarning, match="d/cats is skipped"):
        assert_holds(*read("d"), CLEAN)


def test_a_folder_is_read_in_natural_order_without_its_strays():
    write("d/a/frame2.npy", CLEAN[0])
    write("d/a/frame10.PNG", Image.fromarray(BYTES[1].transpose(1, 2, 0)))
    write("d/b/rest.npz", {"x": CLEAN[2:]})
    for stray in (
        ".DS_Store",
        "Thumbs.db",
        "labels.csv",
        "a.wav",
        "__MACOSX/._a.png",
        ".cache/a.npy",
    ):
        write(f"d/{stray}", b"junk")
    assert_holds(*read("d"), CLEAN)


def rotated():
    image = RGB.transpose(Image.Transpose.ROTATE_90)
    image.getexif()[0x0112] = 6  # Orientation: turn clockwise to view.
    return image


DEEP = BYTES[0, 0].astype(np.uint16) * 257
IMAGES = {
    "rgb.png": (RGB, RGB),
    "rgb.BMP": (RGB, RGB),
    "named_wrongly.jpg": (RGB, RGB),
    "rgba.png": (RGB.convert("RGBA"), RGB),
    "palette.png": (RGB.quantize(256), RGB),
    "cmyk.tif": (RGB.convert("CMYK"), RGB),
    "rotated.png": (rotated(), RGB),
    "rotated.tiff": (rotated(), RGB),
    "grey.png": (GREY, GREY),
    "grey_alpha.png": (GREY.convert("LA"), GREY),
    "deep.png": (Image.fromarray(DEEP), GREY),
    "deep.pgm": (Image.fromarray(DEEP), GREY),
    "deep_big_endian.tif": (Image.fromarray(DEEP.astype(">u2")), GREY),
}


@pytest.mark.parametrize(("mode", "channels"), [("RGB", 3), ("L", 1)])
@pytest.mark.parametrize("name", IMAGES)
def test_images_as_people_save_them(name, mode, channels):
    image, clean = IMAGES[name]
    path = write(name.replace(".jpg", ".png"), image).rename(name)
    expected = np.atleast_3d(clean.convert(mode)).transpose(2, 0, 1) / 255
    assert_holds(*read(path, [Slot("x", (1, channels, 6, 8), torch.float32)]), expected)


@pytest.mark.parametrize(("resize", "size"), [((3,), (3, 4)), ((4, 6), (4, 6)), ((12,), (12, 16))])
def test_resize_then_centre_crop_then_normalise(resize, size):
    mean, std = (0.1, 0.2, 0.3), (0.5, 0.6, 0.7)
    x = torch.from_numpy(CLEAN[:1])
    x = torch.nn.functional.interpolate(x, size, mode="bilinear", antialias=True)
    top, left = round((size[0] - 2) / 2), round((size[1] - 2) / 2)
    x = x[..., top : top + 2, left : left + 2]
    expected = (x - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
    slot = Slot("x", (1, 3, 2, 2), torch.float32)
    (actual,) = read(write("a.png", RGB), [slot], resize=resize, mean=mean, std=std)
    assert_holds(actual, expected, atol=1e-5)


@pytest.mark.parametrize(("name", "content"), [("a.png", RGB), ("a.npy", BYTES[0])])
def test_a_model_that_takes_raw_frames(name, content):
    slot = Slot("frame", (1, 6, 8, 3), torch.uint8)
    assert np.array_equal(read(write(name, content), [slot])[0][0, 0], RGB)


def test_transparency_is_ignored_with_a_warning():
    image = RGB.copy()
    image.putalpha(7)
    with pytest.warns(TosaicWarning, match="transparent"):
        assert_holds(*read(write("a.png", image)), CLEAN[0])


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a data file was unpickled",)


REFUSED = {
    "pickle": ("a.npy", np.array([Trap()]), {}, "pickled"),
    "pickle_in_archive": ("a.npz", {"x": np.array([Trap()])}, {}, "pickled"),
    "complex": ("a.npy", CLEAN * 1j, {}, "complex"),
    "wrong_shape": ("a.npy", CLEAN[..., :7], {}, r"\(4, 3, 6, 7\).*'x'.*\(1, 3, 6, 8\)"),
    "swapped_sides": ("a.npy", CLEAN.swapaxes(2, 3), {}, "has shape"),
    "empty": ("a.npy", CLEAN[:0], {}, "no samples"),
    "nan": ("a.npy", CLEAN * np.nan, {}, "a.npy holds NaN"),
    "uint8_of_unknown_scale": ("a.npy", BYTES, {}, "0 to 255 or 0 to 1"),
    "floats_above_pixel_max": ("a.npy", BYTES * 1.0, {"pixel_max": 1}, "0 to 255, not from 0 to"),
    "floats_below_pixel_max": ("a.npy", CLEAN, {"pixel_max": 255}, "not from 0 to --pixel-max"),
    "int64_above_pixel_max": ("a.npy", BYTES.astype(int), {"pixel_max": 1}, "--pixel-max 1"),
    "signed_pixels": ("a.npy", BYTES.view(np.int8), {"pixel_max": 255}, "from -128"),
    "bytes_for_an_integer_input": (
        "a.npy",
        BYTES,
        {"slots": takes(1, 3, 6, 8, dtype=torch.uint8), "pixel_max": 1},
        "for a float input",
    ),
    "appended_labels": ("a.npy", [CLEAN, np.arange(4)], {}, r"from byte \d+ has shape \(4,\)"),
    "appended_archives": ("a.npz", [{"x": CLEAN}, {"x": CLEAN}], {}, "appended to"),
    "keys_alike_but_for_case": (
        "a.npz",
        {"IDS": IDS, "Ids": IDS, "mask": IDS % 2},
        {"slots": TOKENS},
        "not clear which",
    ),
    "swapped_sides_of_grey": ("a.npy", CLEAN[:, 0].mT, {"slots": takes(1, 1, 6, 8)}, "has shape"),
    "mean_in_bytes": ("a.png", RGB, {"mean": (127.5,)}, "--pixel-max 255"),
    "two_means": ("a.png", RGB, {"mean": (0.1, 0.2)}, "3 channel"),
    "two_candidates": ("a.npz", {"train": CLEAN, "test": CLEAN}, {}, "not clear which"),
    "other_suffix": ("a.pt", b"", {}, "not a .npy"),
    "wrong_size": ("a.png", RGB.resize((9, 9)), {}, "9x9.*6x8\n.*--resize"),
    "resized_too_small": ("a.png", RGB, {"resize": (4,)}, "--resize 8 or more"),
    "float_image": ("a.tif", GREY.convert("F"), {}, "32-bit"),
    "too_many_for_a_batch": (
        "a.npy",
        CLEAN,
        {"slots": [Slot("x", (3, 3, 6, 8), torch.float32)]},
        "batches of 3",
    ),
    "one_array_for_two_inputs": ("a.npy", IDS, {"slots": TOKENS}, "ids=..., mask=..."),
    "missing_input": ("a.npz", {"ids": IDS}, {"slots": TOKENS}, "ids=..., mask=..."),
    "unequal_counts": ("a.npz", {"ids": IDS, "mask": IDS[:2]}, {"slots": TOKENS}, "2 of 'mask'"),
    "fractional_ids": ("a.npy", IDS / 2, {"slots": TOKENS[:1]}, "holds 0.5"),
    "mask_of_two": ("a.npy", IDS, {"slots": TOKENS[1:]}, "holds 2"),
    "image_for_tokens": ("a.png", RGB, {"slots": TOKENS[:1]}, "is an image"),
    "flags_for_tokens": ("a.npy", IDS, {"slots": TOKENS[:1], "std": (2,)}, "no input is one"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_name_the_cause(case):
    name, content, options, message = REFUSED[case]
    with pytest.raises(InvalidInput, match=message):
        read(write(name, content), **options)


def test_values_appended_without_a_header_are_refused():
    data = write("a.npy", CLEAN).read_bytes()
    with pytest.raises(InvalidInput, match=f"cannot read a.npy from byte {len(data)}"):
        read(write("a.npy", data + CLEAN.tobytes()))


@pytest.mark.parametrize("kept", [0, 0.02, 0.5])
@pytest.mark.parametrize(
    ("name", "content"), [("a.npy", CLEAN), ("a.npz", {"x": CLEAN}), ("a.png", RGB)]
)
def test_truncated_files_are_named(name, content, kept):
    data = write(name, content).read_bytes()
    with pytest.raises(InvalidInput, match=f"cannot read .*{name}"):
        read(write(name, data[: int(len(data) * kept)]))


@pytest.mark.parametrize(
    ("module", "limit", "name", "content"),
    [
        (samples, "MAX_SAMPLES", "a.npy", CLEAN),
        (npy, "MAX_FORTRAN_BYTES", "a.npy", np.asfortranarray(CLEAN)),
        (images, "MAX_PIXELS", "a.png", RGB),
        (text, "MAX_BYTES", "a.csv", "1\n2\n"),
    ],
)
def test_limits(monkeypatch, module, limit, name, content):
    monkeypatch.setattr(module, limit, 3)
    with pytest.raises(InvalidInput, match="over"):
        read(write(name, content), takes(1, 2) if module is text else takes(1, 3, 6, 8))


def test_an_archive_is_streamed():
    values = np.zeros((400, 10_000), np.float32)
    stream = Samples(
        write("a.npz", {"x": values}), [Slot("x", (1, 10_000), torch.float32)], Preprocessing()
    )
    tracemalloc.start()
    count = sum(1 for _ in stream)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 400
    assert peak < values.nbytes / 10
