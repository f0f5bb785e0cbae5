"""Accelerate a pretrained ResNet-18, and show that it gives photographs the same labels.

pip install timm scikit-image
python examples/resnet18_labels.py [--weights FILE] [--json FILE]

The weights are timm/resnet18.a1_in1k, by Ross Wightman, from the Hugging Face Hub or from a
safetensors file. The photographs come with scikit-image.
"""

import argparse
import copy
import json
import sys
from pathlib import Path

import skimage.data
import timm
import torch
import torch.nn.functional as F
from torch import Tensor

import cudakern as ck
from cudakern.bench import accuracy, cudnn, report, timing

MODEL = "resnet18.a1_in1k"
HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
PHOTOGRAPHS = {
    "cat": skimage.data.chelsea,  # Stefan van der Walt, CC0
    "coffee": skimage.data.coffee,  # Rachel Michetti, CC0
    "photographer": skimage.data.camera,  # Lav Varshney, CC0
    "rocket": skimage.data.rocket,  # SpaceX, public domain
    "motorcycle": lambda: skimage.data.stereo_motorcycle()[0],  # Middlebury's 2014 stereo data
}


def prepared(photograph: Tensor) -> Tensor:
    """Its central square, at the size and scale on which the model was trained."""
    pixels = torch.atleast_3d(photograph).expand(-1, -1, 3).permute(2, 0, 1)[None] / 255
    height, width = pixels.shape[2:]
    side = min(height, width)
    square = pixels.narrow(2, (height - side) // 2, side).narrow(3, (width - side) // 2, side)
    small = F.interpolate(square, 224, mode="bicubic", antialias=True)[0]
    mean, std = torch.tensor([timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD])
    scaled: Tensor = (small - mean[:, None, None]) / std[:, None, None]
    return scaled


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, help="a safetensors file, instead of a download")
    parser.add_argument("--json", type=Path, help="write the figures to this file")
    options = parser.parse_args()
    if options.weights and not options.weights.is_file():
        parser.error(f"--weights is {options.weights}, which is not a file")

    source = {"file": str(options.weights)} if options.weights else None
    model = timm.create_model(MODEL, pretrained=True, pretrained_cfg_overlay=source).eval()
    before = model.to(DEVICE, torch.bfloat16, memory_format=torch.channels_last)
    images = torch.stack([prepared(torch.tensor(load())) for load in PHOTOGRAPHS.values()])
    images = images.to(DEVICE, torch.bfloat16, memory_format=torch.channels_last)

    after = ck.accelerate(copy.deepcopy(before))

    exact = copy.deepcopy(before).double()(images.double())
    with cudnn.at_its_best():
        old, new = before(images), after(images)
    verdict = accuracy.judge(new, old, exact)
    describe = timm.data.ImageNetInfo().index_to_description
    labels = {}
    for name, *logits in zip(PHOTOGRAPHS, old, new, strict=True):
        tops = [each.float().softmax(0).max(0) for each in logits]
        labels[name] = [describe(int(top.indices)).split(",")[0] for top in tops]
        cells = (f"{x} ({top.values:.0%})" for x, top in zip(labels[name], tops, strict=True))
        print("{:13} {:28} before, {:28} after".format(name, *cells))
    is_same = torch.equal(old.argmax(1), new.argmax(1))
    swapped = sum(isinstance(each, (ck.nn.Conv2d, ck.nn.Linear)) for each in after.modules())
    print(f"The labels {'are the same' if is_same else 'DIFFER'}, with {swapped} layers swapped.")
    print(f"Error against float64: {verdict.peer_error:.2e} before, {verdict.error:.2e} after")

    figures = {"labels_before_and_after": labels, "same_labels": is_same, "swapped": swapped}
    figures |= verdict._asdict()
    if HAS_GPU:
        with cudnn.at_its_best():
            figures["us_before_and_after"] = times = timing.device_times(
                [before, after], [[images]]
            )
        print(f"Device time: {times[0]:.0f} us before, {times[1]:.0f} us after")
    if options.json:
        provenance = report.provenance() if HAS_GPU else {}
        options.json.write_text(json.dumps(provenance | figures, indent=1) + "\n")
    return 0 if is_same and verdict.accurate and swapped else 1


if __name__ == "__main__":
    sys.exit(main())
