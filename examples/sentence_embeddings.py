"""Accelerate a pretrained sentence encoder, and show that it gives the same embeddings.

pip install transformers
python examples/sentence_embeddings.py [--model NAME_OR_FOLDER] [--json FILE]
"""

import argparse
import copy
import json
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModel, AutoTokenizer

import cudakern as ck
from cudakern.bench import accuracy, report, timing

SENTENCES = [
    "The enzyme folds into its working shape within a millisecond.",
    "A protein takes its three-dimensional structure almost at once.",
    "The night train to the coast leaves from the second platform.",
    "Knead the dough until it springs back, then let it rise for an hour.",
    "Most of a transformer's time is spent multiplying matrices.",
    "Heavy rain is expected in the north, and the river may flood by morning.",
    "She sold her shares a week before the company published its accounts.",
    "How do I reset the password of an account that I have not used in years?",
]


def embed(model: torch.nn.Module, tokens: Tensor, mask: Tensor) -> Tensor:
    """The mean of each sentence's token states, at unit length."""
    # Given a 2-D mask, transformers reads it on the host, which a CUDA graph cannot hold.
    states = model(input_ids=tokens, attention_mask=mask[:, None, None, :]).last_hidden_state
    return torch.nn.functional.normalize((states * mask[..., None]).sum(1), dim=-1)


def tensor_core_launches(run: Callable[[], object]) -> Counter[str]:
    """How often the profiler saw each of cudakern's tensor-core kernels."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    names = [variant.name for variant in ck.variants("linear") if "wgmma" in variant.name]
    names.append("cudakern::matmul::multistage_kernel")  # every portable variant's
    return Counter(name for event in profiler.events() for name in names if name in event.name)


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--json", type=Path, help="write the figures to this file")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This example needs a CUDA GPU, and PyTorch finds none.")

    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    text = tokenizer(SENTENCES * 32, padding=True, return_tensors="pt").to("cuda")
    inputs = text["input_ids"], text["attention_mask"].bool()
    before = AutoModel.from_pretrained(options.model).half().cuda().eval()

    after = ck.accelerate(copy.deepcopy(before))

    exact = embed(copy.deepcopy(before).double(), *inputs)
    embeddings = embed(after, *inputs)
    verdict = accuracy.judge(embeddings, embed(before, *inputs), exact)
    print(f"Error against float64: {verdict.peer_error:.2e} before, {verdict.error:.2e} after")
    nearest = int((embeddings[1 : len(SENTENCES)] @ embeddings[0]).argmax()) + 1
    print(f'Nearest to "{SENTENCES[0]}"\n        is "{SENTENCES[nearest]}"')

    layers = sum(isinstance(module, torch.nn.Linear) for module in after.modules())
    launches = tensor_core_launches(partial(embed, after, *inputs))
    print(f"The profiler saw {launches.total()} tensor-core launches for {layers} Linear layers:")
    print(*(f"  {count:3} x {name}" for name, count in launches.most_common()), sep="\n")

    contenders = [partial(embed, before), partial(embed, after)]
    times = {
        "device": timing.device_times(contenders, [inputs]),
        "loop": timing.loop_times(contenders, inputs, rounds=3),
    }
    for kind, (old, new) in times.items():
        print(f"{len(embeddings)} sentences, {kind} time: {old:.0f} us before, {new:.0f} us after")

    if options.json:
        figures = {"tokens": list(inputs[0].shape), "layers": layers, "launches": launches}
        figures |= {**verdict._asdict(), "us_before_and_after": times}
        options.json.write_text(json.dumps(report.provenance() | figures, indent=1) + "\n")
    return 0 if verdict.accurate and launches.total() == layers else 1


if __name__ == "__main__":
    sys.exit(main())
