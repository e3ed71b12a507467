"""Trains a keyword spotter on whole clips, and compiles it to listen one frame at a time.

So that it needs no download, its keywords are synthetic whistles in noise. For speech, replace
`record` with your own clips. keyword_spotter.c is the firmware's side.
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import tosaic

WORDS = ["nothing", "rising", "falling", "warbling"]
RATE, HOP, BANDS = 8000, 160, 32


def record(count):
    """One-second clips as [count, BANDS, 50 frames] of log energy, and the word in each."""
    words = torch.randint(len(WORDS), (count,))
    start, pitch, loudness = torch.rand(3, count, 1)
    progress = (torch.arange(RATE) / RATE - 0.4 - 0.15 * start) / 0.4
    tunes = torch.stack([0 * progress, progress, 1 - progress, 0.5 + torch.sin(20 * progress) / 2])
    hertz = 500 + 1000 * pitch + 1500 * tunes[words, torch.arange(count)]
    heard = (progress > 0) & (progress < 1) & (words[:, None] > 0)
    whistle = heard * (0.3 + loudness) * torch.sin(2 * torch.pi * hertz.cumsum(1) / RATE)
    frames = (whistle + 0.5 * torch.randn(count, RATE)).unfold(1, HOP, HOP)
    energy = torch.fft.rfft(frames * torch.hann_window(HOP)).abs().square()
    return (F.adaptive_avg_pool1d(energy, BANDS) / 15 + 0.1).log().transpose(1, 2), words


class CausalConv(nn.Conv1d):
    """Pads whole clips while it trains. Afterwards, it keeps the frames that it still needs."""

    def __init__(self, inputs, outputs, dilation):
        super().__init__(inputs, outputs, 3, dilation=dilation)
        self.register_buffer("history", torch.zeros(1, inputs, 2 * dilation))

    def forward(self, frames):
        window = torch.cat([self.history.expand(len(frames), -1, -1), frames], 2)
        if not self.training:
            self.history.copy_(window[..., frames.shape[2] :])
        return super().forward(window).relu()


class Spotter(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(CausalConv(BANDS, BANDS, rate) for rate in (1, 2, 4, 8)))
        self.head = nn.Conv1d(BANDS, len(WORDS), 1)

    def forward(self, frame):
        return self.head(self.layers(frame))


def train(clips, words, epochs=6):
    model = Spotter()
    optimizer = torch.optim.Adam(model.parameters(), lr=4e-3)
    for _ in range(epochs):
        for batch in torch.randperm(len(clips)).split(32):
            optimizer.zero_grad()
            F.cross_entropy(model(clips[batch])[..., -1], words[batch]).backward()
            optimizer.step()
    return model


def listen(program, clip):
    program.reset()
    return [program.run(frame) for frame in clip[None].split(1, dim=2)][-1].argmax()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="ethos-u55-128")
    parser.add_argument("-o", "--output", type=Path, default=Path("out"))
    options = parser.parse_args()

    torch.manual_seed(0)
    (clips, words), (unseen, answers) = record(768), record(32)
    model = train(clips, words)
    whole = model(unseen)[..., -1].argmax(1)

    # The frames go in in order, and None starts the next clip from the initial state.
    frames = [frame for clip in clips[:12].split(1) for frame in (*clip.split(1, dim=2), None)]
    program = tosaic.compile(model.eval(), (frames[0],), target=options.target, calibration=frames)
    streamed = torch.stack([listen(program, clip) for clip in unseen])

    print(f"{program.report}\n\nAccuracy on {len(unseen)} unseen clips")
    print(f"  float, whole clips        {(whole == answers).float().mean():.1%}")
    print(f"  NPU, simulated, streaming {(streamed == answers).float().mean():.1%}")
    for name in ("spotter.c", "spotter.tflite"):
        print(*(f"Wrote {path}" for path in program.export(options.output / name)), sep="\n")
    return program, unseen, streamed


if __name__ == "__main__":
    main()
