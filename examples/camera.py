"""Trains a scene classifier on normalised RGB floats, and compiles it to take raw BGR frames.

The scenes are the two photographs that scikit-learn ships, by danielbuechele and vultilion, under
CC BY 2.0. A frame is a small view of one of them. camera.c is the firmware's side.
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_sample_images
from torch import nn

import tosaic

SIDE = 48
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class SceneNet(nn.Module):
    """Gives the probabilities of the temple and of the flower."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 16, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
        )
        self.classifier = nn.Linear(32, 2)

    def forward(self, image):
        return self.classifier(self.features(image).mean((2, 3))).softmax(1)


def film(count, columns):
    """Frames as a sensor gives them, [count, SIDE, SIDE, BGR] in bytes, and the scene in each."""
    photos = torch.stack([torch.tensor(x)[:, columns] for x in load_sample_images().images])
    views = photos.flip(3).unfold(1, SIDE, 1).unfold(2, SIDE, 1)
    scenes, rows, columns = (torch.randint(n, (count,)) for n in views.shape[:3])
    return views[scenes, rows, columns].permute(0, 2, 3, 1).contiguous(), scenes


def prepared(frames):
    """The work that training does on every frame, and that the firmware is spared."""
    return ((frames.flip(3) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)


def train(images, scenes, epochs=4):
    model = SceneNet()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(32):
            optimizer.zero_grad()
            nn.functional.nll_loss(model(images[batch]).log(), scenes[batch]).backward()
            optimizer.step()
    return model.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="ethos-u55-128")
    parser.add_argument("-o", "--output", type=Path, default=Path("out"))
    options = parser.parse_args()

    torch.manual_seed(0)
    (frames, scenes), (unseen, answers) = film(512, slice(0, 400)), film(100, slice(400, None))
    model = train(prepared(frames), scenes)

    program = tosaic.compile(
        model,
        (prepared(frames[:1]),),
        target=options.target,
        calibration=frames[:64],
        ports={
            "image": tosaic.Camera("uint8", "BGR", MEAN, STD),
            "output": tosaic.PortType("uint8", scale=1 / 255),
        },
    )
    results = torch.cat([program.run(frame) for frame in unseen])

    print(f"{program.report}\n\nAccuracy on {len(unseen)} frames from unseen parts of the scenes")
    for name, y in (("float, prepared", model(prepared(unseen))), ("NPU, simulated, raw", results)):
        print(f"  {name:19} {(y.argmax(1) == answers).float().mean():.1%}")
    for name in ("scenes.c", "scenes.tflite"):
        print(*(f"Wrote {path}" for path in program.export(options.output / name)), sep="\n")
    return program, unseen, results


if __name__ == "__main__":
    main()
