"""Train a small stack of a folding model's blocks to imitate another, until its loss has halved.

pip install transformers; or for Boltz, pip install --no-deps -r requirements/models.txt
python examples/pair_stack_training.py [--model M] [--residues N] [--width C] [--json FILE]

It trains three copies on the same batches, with the same dropout: in fp32, under bf16 autocast, and
under autocast after `accelerate`. It fails if the last one's curve is over twice as far from the
first as the second's.
"""

import argparse
import copy
import json
import sys
from pathlib import Path

import torch
from torch import Tensor

import cudakern as ck
from cudakern.bench import packages, report

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYERS, MOST_STEPS, LEARNING_RATE = 2, 2000, 2e-3


def esmfold2(width: int) -> torch.nn.Module:
    module = packages.imported("transformers.models.esmfold2.modeling_esmfold2")
    sizes = {"pairwise_hidden_size": width, "pair_transition_intermediate_size": 2 * width}
    stack: torch.nn.Module = module.EsmFold2PairUpdateStack(module.EsmFold2Config(**sizes), LAYERS)
    return stack


class Boltz(torch.nn.Module):
    """Its Pairformer, whose single track starts from the pairs and is added to them at the end."""

    def __init__(self, width: int) -> None:
        super().__init__()
        module = packages.imported("boltz.model.layers.pairformer")
        self.stack = module.PairformerModule(width, width, LAYERS, 2, dropout=0.25, v2=True)

    def forward(self, pairs: Tensor, mask: Tensor) -> Tensor:
        singles, pairs = self.stack(pairs[:, 0], pairs, mask[:, 0], mask)
        return torch.add(pairs, singles[:, None])


MODELS = {"esmfold2": esmfold2, "boltz": Boltz}


@torch.no_grad()
def pair_stack(model: str, width: int) -> torch.nn.Module:
    stack = MODELS[model](width)
    for module in stack.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.normal_(std=module.in_features**-0.5)
    return stack.to(DEVICE)


class Trainee:
    def __init__(self, model: torch.nn.Module, is_bf16: bool) -> None:
        self.model, self.is_bf16 = model, is_bf16
        self.optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
        self.losses: list[float] = []

    def step(self, pairs: Tensor, mask: Tensor, target: Tensor) -> None:
        torch.manual_seed(len(self.losses))
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.is_bf16):
            result = self.model(pairs, mask)
        loss = (result.float() - target).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.losses.append(loss.item())

    def has_halved(self) -> bool:
        return bool(self.losses) and self.losses[-1] <= self.losses[0] / 2

    def distance(self, other: "Trainee") -> float:
        """The root mean square of the curves' difference."""
        difference = torch.tensor(self.losses).double() - torch.tensor(other.losses)
        return float(difference.square().mean().sqrt())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="esmfold2")
    parser.add_argument("--residues", type=int, default=101 if DEVICE == "cuda" else 12)
    parser.add_argument("--width", type=int, default=128 if DEVICE == "cuda" else 32)
    parser.add_argument("--json", type=Path, help="write the figures to this file")
    options = parser.parse_args()
    n, width = options.residues, options.width
    if min(n, width) < 2 or width % 2:
        parser.error("--residues and --width must be 2 or more, and the width even")

    torch.manual_seed(0)
    teacher, start = pair_stack(options.model, width).eval(), pair_stack(options.model, width)
    fp32, eager = Trainee(copy.deepcopy(start), False), Trainee(copy.deepcopy(start), True)
    ours = Trainee(ck.accelerate(start, only="folding"), True)
    is_residue = torch.arange(n, device=DEVICE) < n - n // 10  # the rest is padding
    mask = (is_residue[:, None] & is_residue)[None].float()
    while not (fp32.has_halved() and ours.has_halved()) and len(ours.losses) < MOST_STEPS:
        pairs = torch.randn(1, n, n, width, device=DEVICE)
        with torch.no_grad():
            target = teacher(pairs, mask)
        for trainee in (fp32, eager, ours):
            trainee.step(pairs, mask, target)

    distances = eager.distance(fp32), ours.distance(fp32)
    is_right = ours.has_halved() and distances[1] <= 2 * distances[0]
    print(f"{LAYERS} layers of width {width}, {n} residues, {len(ours.losses)} steps, on {DEVICE}")
    print(f"Loss: from {ours.losses[0]:.4f} to {ours.losses[-1]:.4f}")
    print(f"Distance from fp32's curve: {distances[0]:.2e} eager, {distances[1]:.2e} accelerated")

    if options.json:
        figures = {"residues": n, "width": width, "layers": LAYERS, "steps": len(ours.losses)}
        results = {"first_and_last_loss": [ours.losses[0], ours.losses[-1]], "accurate": is_right}
        results |= {"eager_and_our_distance": distances}
        provenance = report.provenance() if DEVICE == "cuda" else {}
        options.json.write_text(json.dumps(provenance | figures | results, indent=1) + "\n")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
