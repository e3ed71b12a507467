"""Compiles a pretrained ResNet-18, and checks that it classifies photographs as PyTorch does.

Needs `pip install timm scikit-image scikit-learn`, and downloads weights from Hugging Face. The
photographs are those that scikit-image and scikit-learn ship, which credit their authors.
"""

import argparse
from pathlib import Path

import timm
import torch
from PIL import Image
from skimage import data
from sklearn.datasets import load_sample_images
from torchvision import transforms

import tosaic


def crops(count, config, seed):
    """Random crops of each photograph in turn, prepared as the model expects."""
    photographs = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    photographs += [data.stereo_motorcycle()[0], *load_sample_images().images]
    prepare = transforms.Compose(
        [
            Image.fromarray,
            transforms.RandomResizedCrop(config["input_size"][1:], scale=(0.3, 1.0)),
            transforms.ToTensor(),
            transforms.Normalize(config["mean"], config["std"]),
        ]
    )
    torch.manual_seed(seed)
    return [prepare(photographs[i % len(photographs)])[None] for i in range(count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="ethos-u85-256")
    parser.add_argument("-o", "--output", type=Path, default=Path("out"))
    options = parser.parse_args()

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    calibration = crops(32, model.pretrained_cfg, seed=0)
    program = tosaic.compile(
        model,
        (calibration[0],),
        target=options.target,
        calibration=calibration,
        layout="channels_last",
        progress=True,
    )
    program.save(options.output / "resnet18")
    print(program.report)

    others = crops(64, model.pretrained_cfg, seed=1)
    with torch.no_grad():
        agreed = sum(int(program.run(x).argmax() == model(x).argmax()) for x in others)
    print(f"\nThe top class is the float model's on {agreed} of {len(others)} other crops.")


if __name__ == "__main__":
    main()
