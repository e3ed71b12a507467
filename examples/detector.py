"""Trains a detector of shapes on scenes that it draws, and compiles all of it for a board.

The NPU runs the network, and the CPU thresholds its boxes and suppresses the duplicates.
detector.c is the firmware's side.
"""

import argparse
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn
from torch.nn import functional as F

import tosaic

SHAPES = ["disc", "square", "triangle"]
SIDE, STRIDE = 64, 8
CELLS = SIDE // STRIDE


def draw_scene():
    """A frame as a sensor gives it, and a row for each shape: left, top, right, bottom, class."""
    image = Image.fromarray(np.uint8(torch.randint(90, (SIDE, SIDE, 3))))
    pen, objects = ImageDraw.Draw(image), []
    for quarter in random.sample(range(4), random.randint(1, 3)):
        size, shape = random.randint(12, 26), random.randrange(len(SHAPES))
        left, top = (SIDE // 2 * i + random.randint(0, 31 - size) for i in divmod(quarter, 2))
        box = left, top, left + size, top + size
        colour = tuple(random.randint(110, 255) for _ in range(3))
        if SHAPES[shape] == "triangle":
            pen.polygon([(left + size / 2, top), box[2:], (left, top + size)], colour)
        else:
            (pen.ellipse if SHAPES[shape] == "disc" else pen.rectangle)(box, colour)
        objects.append([*box, shape])
    return torch.tensor(np.array(image)), torch.tensor(objects).float()


def prepared(frames):
    return frames.permute(0, 3, 1, 2) / 255


class Detector(nn.Module):
    """Each cell of a grid predicts its distances to the sides of the shape that it lies in."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential()
        for inputs, outputs, stride in (3, 8, 2), (8, 16, 2), (16, 32, 2), (32, 32, 1), (32, 32, 1):
            convolution = nn.Conv2d(inputs, outputs, 3, stride, 1)
            self.backbone.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU()])
        self.distances, self.classes = nn.Conv2d(32, 4, 1), nn.Conv2d(32, len(SHAPES), 1)
        steps = (torch.arange(CELLS) + 0.5) * STRIDE
        self.register_buffer("centres", torch.cartesian_prod(steps, steps).flip(1))

    def heads(self, image):
        features = self.backbone(image)
        return [head(features).flatten(2).mT for head in (self.distances, self.classes)]

    def forward(self, image):
        distances, logits = self.heads(image)
        scores, classes = logits[0].sigmoid().max(1)
        likely = scores > 0.3
        centres, distances = self.centres[likely], STRIDE * distances[0][likely]
        boxes = torch.cat([centres - distances[:, :2], centres + distances[:, 2:]], 1)
        scores, classes = scores[likely], classes[likely]
        kept = tosaic.nms(boxes, scores, 0.4)
        return {"boxes": boxes[kept], "scores": scores[kept], "classes": classes[kept]}


def targets(objects, centres):
    """The cells near a shape's middle answer for it."""
    distances, classes = torch.zeros(len(centres), 4), torch.zeros(len(centres), len(SHAPES))
    for box, shape in zip(objects[:, :4], objects[:, 4].long(), strict=True):
        near = (centres - (box[:2] + box[2:]) / 2).abs().amax(1) <= 0.7 * STRIDE
        distances[near] = torch.cat([centres - box[:2], box[2:] - centres], 1)[near] / STRIDE
        classes[near, shape] = 1
    return distances, classes


def train(scenes, epochs=6):
    model, images = Detector(), prepared(torch.stack([frame for frame, _ in scenes]))
    wanted = (targets(objects, model.centres) for _, objects in scenes)
    distances, classes = map(torch.stack, zip(*wanted, strict=True))
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, epochs * len(scenes) // 16)
    for _ in range(epochs):
        for batch in torch.randperm(len(scenes)).split(16):
            (sides, logits), inside = model.heads(images[batch]), classes[batch].any(2)
            loss = 10 * F.binary_cross_entropy_with_logits(logits, classes[batch])
            optimizer.zero_grad()
            (loss + F.l1_loss(sides[inside], distances[batch][inside])).backward()
            optimizer.step()
            schedule.step()
    return model.eval().requires_grad_(False)


def overlaps(box, others):
    shared = (box[2:].minimum(others[:, 2:]) - box[:2].maximum(others[:, :2])).clamp(0).prod(1)
    return shared / ((box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared)


def mean_average_precision(detections, truths):
    """As in PASCAL VOC: a box is right if it is the first to overlap an object by half."""
    precisions = []
    for shape in range(len(SHAPES)):
        ranked = []
        for found, objects in zip(detections, truths, strict=True):
            missing, mine = objects[objects[:, 4] == shape, :4], found["classes"] == shape
            for box, score in zip(found["boxes"][mine], found["scores"][mine], strict=True):
                hit = overlaps(box, missing) >= 0.5  # Shapes lie apart, so one at most.
                ranked.append((score.item(), bool(hit.any())))
                missing = missing[~hit]
        right = torch.tensor([hit for _, hit in sorted(ranked, key=lambda row: -row[0])])
        precision = (right.cumsum(0) / torch.arange(1, len(right) + 1)).flip(0).cummax(0)[0].flip(0)
        precisions.append(precision[right].sum() / (torch.cat(truths)[:, 4] == shape).sum())
    return torch.stack(precisions).mean().item()


def picture(frames, detections, zoom=4):
    sheet = Image.fromarray(torch.cat(list(frames), 1).numpy())
    sheet = sheet.resize((zoom * sheet.width, zoom * sheet.height), Image.Resampling.NEAREST)
    pen = ImageDraw.Draw(sheet)
    for number, found in enumerate(detections):
        boxes = zoom * (found["boxes"] + torch.tensor([number * SIDE, 0] * 2))
        for box, score, shape in zip(
            boxes.tolist(), found["scores"], found["classes"], strict=True
        ):
            pen.rectangle(box, outline="yellow", width=2)
            pen.text(
                (box[0] + 4, box[1] + 3),
                f"{SHAPES[shape]} {score:.2f}",
                stroke_width=2,
                stroke_fill="black",
            )
    return sheet


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="himax-we2")
    parser.add_argument("-o", "--output", type=Path, default=Path("out"))
    options = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    scenes = [draw_scene() for _ in range(1024)]
    frames, truths = zip(*(draw_scene() for _ in range(200)), strict=True)
    model, images = train(scenes), prepared(torch.stack(frames)).split(1)

    samples = [prepared(frame[None]) for frame, _ in scenes[:64]]
    program = tosaic.compile(
        model,
        (samples[0],),
        target=options.target,
        calibration=samples,
        fallback="cpu",
        capacity=24,
    )
    results = [program.run(image) for image in images]

    print(f"{program.report}\n\nmAP at an overlap of 0.5, on {len(images)} unseen scenes")
    for name, found in (("float, PyTorch", map(model, images)), ("NPU, simulated", results)):
        print(f"  {name} {mean_average_precision(list(found), truths):.1%}")
    print(*(f"Wrote {path}" for path in program.export(options.output / "shapes.c")), sep="\n")
    picture(frames[:4], results[:4]).save(path := options.output / "shapes.png")
    print(f"Wrote {path}")
    return program, frames, results


if __name__ == "__main__":
    main()
