import io
import tracemalloc
import wave
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from tests.data.files import assert_holds, read, takes, write
from tosaic import InvalidInput, TosaicWarning
from tosaic.data import Preprocessing, Samples

PCM = np.array([0, 1, -1, 32767, -32768, 12345], np.int16)


def tone(rate, seconds=1.5, hertz=440):
    """Fades in and out, so that it has no frequencies that resampling removes."""
    time = np.arange(round(rate * seconds)) / rate
    return 0.5 * np.sin(2 * np.pi * hertz * time) * np.sin(np.pi * time / seconds) ** 2


def encoded(values, rate=16000, subtype=None, format="WAV"):
    soundfile.write(file := io.BytesIO(), values, rate, subtype, format=format)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels", "atol"),
    [
        ("a.wav", "PCM_U8", 16000, 1, 1e-2),
        ("a.wav", "ULAW", 8000, 1, 2e-2),
        ("A.WAV", "PCM_16", 44100, 2, 1e-4),
        ("a.wav", "PCM_24", 48000, 6, 1e-5),
        ("a.wav", "PCM_32", 22050, 1, 1e-5),
        ("a.wav", "FLOAT", 96000, 2, 1e-5),
        ("a.flac", "PCM_16", 16000, 1, 1e-4),
        ("a.flac", "PCM_24", 11026, 2, 1e-5),
    ],
)
def test_any_rate_depth_and_channel_count(name, subtype, rate, channels, atol):
    gains = np.arange(1, channels + 1) * 2 / (channels + 1)  # They average 1.
    path = write(name, encoded(np.outer(tone(rate), gains), rate, subtype, name[2:].upper()))
    assert_holds(*read(path, takes(1, 8000), sample_rate=16000), tone(16000), atol)


def test_frequencies_above_the_models_are_removed():
    path = write("a.wav", encoded(tone(48000, hertz=9000), 48000))
    assert np.abs(read(path, takes(1, 8000), sample_rate=16000)).max() < 1e-3


@pytest.mark.parametrize(("dtype", "scale"), [(torch.int16, 1), (torch.float32, 2**-15)])
def test_pcm_is_exact(dtype, scale):
    with wave.open("a.wav", "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(PCM.tobytes())
    assert_holds(*read("a.wav", takes(1, 6, dtype=dtype), sample_rate=16000), PCM * scale, atol=0)


def test_pcm_saturates():
    path = write("a.wav", encoded(np.array([1.0, -1.5, 0.5]), subtype="FLOAT"))
    (actual,) = read(path, takes(3, dtype=torch.int16), sample_rate=16000)
    assert_holds(actual, [32767, -32768, 16384])


@pytest.mark.parametrize("shape", [(1, 2, 6), (2, 6), (1, 6, 2)])
def test_a_stereo_input_keeps_the_channels_apart(shape):
    stereo = np.stack([PCM, PCM[::-1]], axis=1)
    path = write("a.wav", encoded(stereo))
    (actual,) = read(path, takes(*shape, dtype=torch.int16), sample_rate=16000)
    assert_holds(actual, stereo if shape[-1] == 2 else stereo.T)


@pytest.mark.parametrize(
    ("length", "hop", "expected", "origins"),
    [
        (8, None, [*PCM, 0, 0], ["a.wav"]),
        (4, 3, [*PCM[:4], *PCM[3:], 0], ["a.wav[0.000 s]", "a.wav[0.003 s]"]),
    ],
)
def test_silence_fills_the_last_window(length, hop, expected, origins):
    path, slots = write("a.wav", encoded(PCM, 1000)), takes(1, length, dtype=torch.int16)
    assert_holds(*read(path, slots, sample_rate=1000, hop=hop), expected)
    assert Samples(path, slots, Preprocessing(sample_rate=1000, hop=hop)).origins == origins


def test_a_folder_of_audio_is_read_without_its_strays():
    write("d/yes/1.wav", encoded(PCM))
    for stray in ("labels.csv", "features.npy", "cover.jpg"):
        write(f"d/{stray}", b"junk")
    assert_holds(*read("d", takes(1, 6), sample_rate=16000), PCM / 32768)


def test_a_truncated_wav_is_read_with_a_warning():
    with pytest.warns(TosaicWarning, match="a.wav is cut short: it has 8 of its 12 bytes"):
        (actual,) = read(write("a.wav", encoded(PCM)[:-4]), takes(1, 4), sample_rate=16000)
    assert_holds(actual, PCM[:4] / 32768)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("length", [0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_from_a_pipe_is_whole(length):
    content = encoded(PCM)[:40] + length.to_bytes(4, "little") + PCM.tobytes()
    assert_holds(*read(write("a.wav", content), takes(1, 6), sample_rate=16000), PCM / 32768)


FLAC = encoded(tone(16000), format="FLAC")
REFUSED = {
    "no_rate": (encoded(PCM, 44100), {"sample_rate": None}, "44100 Hz.*\n.*--sample-rate"),
    "features": (encoded(PCM), {"slots": takes(1, 49, 10)}, "takes features"),
    "mono_for_stereo": (encoded(PCM), {"slots": takes(1, 2, 6)}, "1 channel"),
    "image": (encoded(PCM), {"slots": takes(1, 3, 6, 8)}, "has shape"),
    "tokens": (encoded(PCM), {"slots": takes(1, 6, dtype=torch.int64)}, "torch.int16"),
    "pixel_max": (encoded(PCM), {"slots": takes(1, 1, 6), "pixel_max": 1}, "no pixels"),
    "pcm_as_floats": (encoded(PCM * 1.0, subtype="FLOAT"), {}, "reaches 32768"),
    "nan": (encoded(PCM * np.nan, subtype="FLOAT"), {}, "NaN"),
    "no_frames": (encoded(PCM[:0]), {}, "0 time step"),
    "empty": (b"", {}, "cannot read a.wav"),
    "foreign": (b"<html>" * 50, {}, "cannot read a.wav"),
    "cut_in_the_header": (encoded(PCM)[:30], {}, "cannot read a.wav"),
    "flac_cut_short": (FLAC[: len(FLAC) // 2], {}, "cannot read a.wav"),
    "flac_from_a_pipe": (FLAC[:22] + bytes(4) + FLAC[26:], {}, "does not give its length"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_name_the_cause(case):
    content, options, message = REFUSED[case]
    with pytest.raises(InvalidInput, match=message):
        read(write("a.wav", content), **{"slots": takes(1, 600), "sample_rate": 16000, **options})


def test_a_long_recording_is_streamed():
    size = write("a.wav", encoded(np.zeros(8000 * 300), 8000)).stat().st_size
    stream = Samples(Path("a.wav"), takes(1, 16000), Preprocessing(sample_rate=16000))
    tracemalloc.start()
    count = sum(1 for _ in stream)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 300
    assert peak < size / 2
