"""Trains a small CNN on handwritten digits, and compiles it for an Ethos-U NPU.

The digits are those that scikit-learn ships: Alpaydin and Kaynak's, from the UCI repository.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import tosaic


class DigitNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
        self.classifier = nn.Linear(32 * 4 * 4, 10)

    def forward(self, image):
        return self.classifier(self.features(image).flatten(1))


def load():
    """Training and test images, then training and test labels."""
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
    return train_test_split(images, torch.tensor(digits.target), test_size=0.25, random_state=0)


def train(model, images, labels, epochs=8):
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return model


@torch.no_grad()
def accuracy(classify, images, labels):
    chosen = torch.cat([classify(image).argmax(1) for image in images.split(1)])
    return (chosen == labels).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="ethos-u55-128")
    parser.add_argument("-o", "--output", type=Path, default=Path("out"))
    options = parser.parse_args()

    torch.manual_seed(0)
    train_images, test_images, train_labels, test_labels = load()
    print(f"Training on {len(train_images):,} handwritten digits", flush=True)
    model = train(DigitNet(), train_images, train_labels).eval()

    calibration = train_images[:128].split(1)
    program = tosaic.compile(
        model, calibration[:1], target=options.target, calibration=calibration, progress=True
    )
    print(f"\n{program.report}\n")
    print(f"Accuracy on {len(test_images)} unseen digits")
    print(f"  float          {accuracy(model, test_images, test_labels):.1%}")
    print(f"  NPU, simulated {accuracy(program.run, test_images, test_labels):.1%}")

    out = options.output
    program.save(out / "digits")
    # The same job can be done from files, with the command line.
    torch.export.save(torch.export.export(model, (calibration[0].clone(),)), out / "digits.pt2")
    np.save(out / "digits.npy", torch.cat(calibration).numpy())
    print(f"\nEvery layer's figures are in {out / 'digits' / 'report.html'}")


if __name__ == "__main__":
    main()
