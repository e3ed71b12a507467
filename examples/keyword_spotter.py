"""Trains a keyword spotter on whole clips, and compiles it to listen to PCM a hop at a time.

So that it needs no download, the espeak-ng program speaks its words. For real speech, replace
`record` with your own clips. keyword_spotter.c is the firmware's side.
"""

import argparse
import io
import subprocess
import wave
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import tosaic

WORDS = ["", "yes", "no", "up", "down", "stop", "go"]
VOICES = [
    f"{accent}+{x}"
    for accent in ("en", "en-us")
    for x in ("m1", "m2", "m3", "m4", "f1", "f2", "f3")
]
UNSEEN_VOICES = ["en+m7", "en-us+m6", "en+f5", "en-us+f4"]
RATE, WINDOW, HOP, BANDS, HOPS = 16000, 512, 480, 32, 22


def speak(word, voice):
    command = ["espeak-ng", "--stdout", "-z", "-v", voice, word]
    with wave.open(io.BytesIO(subprocess.check_output(command))) as file:
        samples = torch.frombuffer(bytearray(file.readframes(RATE * 4)), dtype=torch.int16)
        return samples.float()[None, None], file.getframerate()


def record(count, voices):
    """Clips of 16-bit PCM, whose level varies by 30 dB, and the word in each."""
    spoken = [[speak(word, voice) for voice in voices] for word in WORDS[1:]]
    words, clips = torch.arange(count) % len(WORDS), torch.zeros(count, HOPS * HOP)
    for clip, word in zip(clips, words, strict=True):
        if word:
            samples, rate = spoken[word - 1][torch.randint(len(voices), ())]
            stretch = RATE / rate * (0.85 + 0.3 * torch.rand(()).item())
            samples = F.interpolate(samples, scale_factor=stretch, mode="linear").flatten()
            start = torch.randint(4 * HOP, ())
            clip[start : start + len(samples)] = samples[: len(clip) - start]
    level, noise = 10 ** (-1.5 * torch.rand(count, 1)), 500 * torch.rand(count, 1)
    clips = level * (clips + noise * torch.randn(clips.shape))
    return clips.round().clamp(-32768, 32767).short(), words


class History(nn.Module):
    """Pads whole clips while it trains. Afterwards, it keeps what the next call still needs."""

    def __init__(self, *shape):
        super().__init__()
        self.register_buffer("kept", torch.zeros(1, *shape))

    def forward(self, x):
        joined = torch.cat([self.kept.expand(*x.shape[:-1], -1), x], -1)
        if not self.training:
            self.kept.copy_(joined[..., x.shape[-1] :])
        return joined


class LogMel(nn.Module):
    def __init__(self):
        super().__init__()
        self.history = History(WINDOW - HOP)
        self.register_buffer("window", torch.hann_window(WINDOW))
        edges = 700 * (torch.logspace(0.05, 1.05, BANDS + 2) - 1)[:, None]  # Even in mels.
        low, centre, high = edges[:-2], edges[1:-1], edges[2:]
        hertz = torch.fft.rfftfreq(WINDOW, 1 / RATE)
        slopes = torch.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre))
        self.register_buffer("filters", slopes.clamp(min=0))

    def forward(self, pcm):
        audio = self.history(pcm / 32768)
        spectrum = torch.stft(
            audio, WINDOW, HOP, window=self.window, center=False, return_complex=True
        )
        return (self.filters @ spectrum.abs().square() + 1e-6).log() / 4 + 1


class Spotter(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.network = LogMel(), nn.Sequential()
        for rate in (1, 2, 4, 4):
            convolution = nn.Conv1d(BANDS, BANDS, 3, dilation=rate)
            self.network.extend(
                [History(BANDS, 2 * rate), convolution, nn.BatchNorm1d(BANDS), nn.ReLU()]
            )
        self.network.append(nn.Conv1d(BANDS, len(WORDS), 1))

    def forward(self, pcm):
        return self.network(self.features(pcm))


def train(clips, words, epochs=8):
    model = Spotter()
    features, batches = model.features(clips), epochs * -(-len(clips) // 32)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, batches)
    for _ in range(epochs):
        for batch in torch.randperm(len(clips)).split(32):
            optimizer.zero_grad()
            F.cross_entropy(model.network(features[batch])[..., -1], words[batch]).backward()
            optimizer.step()
            schedule.step()
    for layer in model.network:  # The statistics are final, and the histories still pad.
        layer.train(isinstance(layer, History))
    return model


def listen(program, clip):
    program.reset()
    return [program.run(hop) for hop in clip[None].split(HOP, dim=1)][-1].argmax()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="ethos-u55-128")
    parser.add_argument("--clips", type=int, default=105, help="how many to test on")
    parser.add_argument("-o", "--output", type=Path, default=Path("out"))
    options = parser.parse_args()

    torch.manual_seed(0)
    (clips, words), (unseen, answers) = record(1024, VOICES), record(options.clips, UNSEEN_VOICES)
    model = train(clips, words)
    whole = model(unseen)[..., -1].argmax(1)

    # The hops go in in order, and None starts the next clip from the initial state.
    hops = [hop for clip in clips[:21].split(1) for hop in (*clip.split(HOP, dim=1), None)]
    program = tosaic.compile(model.eval(), (hops[0],), target=options.target, calibration=hops)
    streamed = torch.stack([listen(program, clip) for clip in unseen])

    print(f"{program.report}\n\nAccuracy on {len(unseen)} clips of unseen voices")
    print(f"  float, whole clips        {(whole == answers).float().mean():.1%}")
    print(f"  NPU, simulated, streaming {(streamed == answers).float().mean():.1%}")
    for name in ("spotter.c", "spotter.tflite"):
        print(*(f"Wrote {path}" for path in program.export(options.output / name)), sep="\n")
    return program, unseen, streamed


if __name__ == "__main__":
    main()
