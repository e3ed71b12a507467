"""Trains the digit classifier with 4-bit weights in the loop, and deploys what was trained.

Needs the `demo` and `qat` extras. The digits are Alpaydin and Kaynak's, from the UCI repository.
"""

import torch
from digits import DigitNet, accuracy, load, train
from torch import nn
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import tosaic
from tosaic.pt2e import Quantizer


def main():
    torch.manual_seed(0)
    train_images, test_images, train_labels, test_labels = load()
    model = train(DigitNet(), train_images, train_labels).eval()
    print(f"Accuracy on {len(test_images)} unseen digits")
    print(f"  float           {accuracy(model, test_images, test_labels):.1%}")

    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(model.train(), (train_images[:2],), dynamic_shapes=any_batch)
    quantizer = Quantizer(qat=True, overrides={nn.Conv2d: "int4", nn.Linear: "int4"})
    prepared = prepare_qat_pt2e(exported.module(), quantizer)
    train(prepared, train_images, train_labels, epochs=3)
    quantised = move_exported_model_to_eval(convert_pt2e(prepared))
    print(f"  fake-quantised  {accuracy(quantised, test_images, test_labels):.1%}")

    program = tosaic.compile(quantised, (test_images[:1],), target="ethos-u85-256")
    print(f"  NPU, simulated  {accuracy(program.run, test_images, test_labels):.1%}")
    deployed = torch.cat([program.run(image) for image in test_images.split(1)])
    steps = ((deployed - quantised(test_images)) / program.outputs[0].scale).abs().round()
    print(f"Outputs within one step of the trained model's: {(steps <= 1).float().mean():.2%}")
    print(f"Outputs equal to the trained model's: {(steps == 0).float().mean():.2%}")


if __name__ == "__main__":
    main()
