"""Train a ResNet-18 in fp32, under bf16 autocast, and under autocast after `accelerate`.

pip install timm scikit-image
python examples/resnet18_training.py [--steps N] [--batch N] [--size N] [--seed N] [--json FILE]

It learns which of scikit-image's photographs a crop is from. The three runs share their first
weights and their batches. The steps are small and no batch is seen twice, so the runs stay on one
path, and the distance between their loss curves is that of their arithmetic.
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
from cudakern.bench import cudnn, report

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
PHOTOGRAPHS = (
    skimage.data.astronaut,  # NASA, public domain
    skimage.data.chelsea,  # Stefan van der Walt, CC0
    skimage.data.coffee,  # Rachel Michetti, CC0
    skimage.data.hubble_deep_field,  # NASA, public domain
    skimage.data.immunohistochemistry,  # the Center for Microscopy and Molecular Imaging
    skimage.data.rocket,  # SpaceX, public domain
)
LARGEST_CROP = 256
LEARNING_RATE = 0.015

Batch = tuple[Tensor, Tensor]


def batches(count: int, batch: int, size: int) -> list[Batch]:
    """Random crops, each labelled with its photograph."""
    photographs = [(torch.tensor(load()) / 255 - 0.5) / 0.25 for load in PHOTOGRAPHS]

    def crop(photograph: Tensor) -> Tensor:
        top, left = (int(torch.randint(side - size + 1, ())) for side in photograph.shape[:2])
        return photograph[top : top + size, left : left + size]

    labels = torch.arange(batch) % len(photographs)
    stacks = (torch.stack([crop(photographs[i]) for i in labels.tolist()]) for _ in range(count))
    return [(each.to(DEVICE).permute(0, 3, 1, 2), labels.to(DEVICE)) for each in stacks]


def resnet() -> torch.nn.Module:
    """Started so that training is not chaotic, and so that every layer counts."""
    model = timm.create_model("resnet18", num_classes=len(PHOTOGRAPHS))
    for name, parameter in model.named_parameters():
        if parameter.dim() == 4:  # a norm follows, so larger filters only turn more slowly
            parameter.data *= 4
        elif name.endswith("bn1.bias"):  # few values lie at ReLU's corner
            parameter.data.fill_(1.5)
        elif name.endswith("bn2.weight"):  # timm's zero would hide the whole block
            parameter.data.fill_(0.2)
    ready: torch.nn.Module = model.to(DEVICE, memory_format=torch.channels_last)
    return ready


def train(model: torch.nn.Module, data: list[Batch], autocast: bool) -> Tensor:
    """Each step's loss."""
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    losses = []
    for images, labels in data:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = F.cross_entropy(model(images).float(), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).double().cpu()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=48)
    parser.add_argument("--size", type=int, default=40, help="of a crop, in pixels")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="write the figures to this file")
    options = parser.parse_args()
    if min(options.steps, options.batch) < 2 or not 1 <= options.size <= LARGEST_CROP:
        parser.error(f"--steps and --batch must be 2 or more, and --size 1 to {LARGEST_CROP}")

    torch.manual_seed(options.seed)
    model, data = resnet(), batches(options.steps, options.batch, options.size)
    accelerated = ck.accelerate(copy.deepcopy(model))
    with cudnn.as_reference():  # fp32 without TF32
        curves = {
            "fp32": train(copy.deepcopy(model), data, autocast=False),
            "eager": train(model, data, autocast=True),
            "accelerated": train(accelerated, data, autocast=True),
        }

    where = torch.cuda.get_device_name() if HAS_GPU else "the CPU, where no kernel of ours runs"
    print(f"{options.steps} steps of {options.batch} crops, on {where}")
    last, distances, is_halved = max(options.steps // 10, 1), {}, True
    for name, curve in curves.items():
        start, end = curve[0].item(), curve[-last:].mean().item()
        is_halved &= end <= start / 2
        distances[name] = (curve - curves["fp32"]).square().mean().sqrt().item()
        print(f"{name:12} loss {start:.4f} to {end:.4f}, RMS from fp32 {distances[name]:.2e}")
    is_near = distances["accelerated"] <= 2 * distances["eager"]
    swapped = sum(isinstance(each, (ck.nn.Conv2d, ck.nn.Linear)) for each in accelerated.modules())
    print(f"The loss {'halved' if is_halved else 'did NOT halve'}, with {swapped} layers swapped.")
    print(f"Our curve is {'' if is_near else 'NOT '}within twice eager bf16's distance from fp32.")

    if options.json:
        figures = {name: getattr(options, name) for name in ("steps", "batch", "size", "seed")}
        figures |= {"swapped": swapped, "halved": is_halved, "near": is_near}
        figures["rms_from_fp32"] = distances
        figures["losses"] = {name: x.round(decimals=5).tolist() for name, x in curves.items()}
        provenance = report.provenance() if HAS_GPU else {}
        options.json.write_text(json.dumps(provenance | figures, indent=1) + "\n")
    return 0 if is_halved and is_near and swapped else 1


if __name__ == "__main__":
    sys.exit(main())
