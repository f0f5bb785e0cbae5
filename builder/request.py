"""What the environment asks to be built."""

import os
import re
import subprocess
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from builder import BuildError

OLDEST = 80
# sm_80 code runs on all of Ampere and Ada, and the PTX on whatever follows Hopper.
EVERY_SUPPORTED = "8.0 9.0+PTX"


@dataclass(frozen=True, order=True)
class Architecture:
    capability: int
    """90 for compute capability 9.0."""
    ptx: bool = False

    def __str__(self) -> str:
        return f"{self.capability // 10}.{self.capability % 10}{'+PTX' if self.ptx else ''}"


@dataclass(frozen=True)
class Request:
    architectures: tuple[Architecture, ...]
    ops: tuple[str, ...]
    starter: bool

    def __str__(self) -> str:
        variants = "the starter set of" if self.starter else "all"
        ops = ", ".join(self.ops)
        return f"{variants} variants of {ops}, for {' '.join(map(str, self.architectures))}"


def wants_extension(environment: Mapping[str, str] = os.environ) -> bool:
    return environment.get("CUDAKERN_ARCHS", "").strip().lower() != "none"


def read_request(
    known_ops: Mapping[str, Collection[str]], environment: Mapping[str, str] = os.environ
) -> Request:
    ops = _words(environment.get("CUDAKERN_OPS", "")) or ["all"]
    for op in ops:
        if op not in (*known_ops, "all"):
            raise BuildError(f"CUDAKERN_OPS has {op!r}; it takes all, {', '.join(known_ops)}")
    variants = environment.get("CUDAKERN_VARIANTS", "").strip().lower() or "all"
    if variants not in ("all", "starter"):
        raise BuildError(f"CUDAKERN_VARIANTS is {variants!r}; it takes all or starter")
    named = known_ops if "all" in ops else ops
    return Request(
        _architectures(environment.get("CUDAKERN_ARCHS", "")),
        tuple(sorted({each for op in named for each in (op, *known_ops[op])})),
        variants == "starter",
    )


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s,;]+", text.lower())


def _architectures(text: str) -> tuple[Architecture, ...]:
    words = _words(text) or _default_architectures()
    wants_ptx: dict[int, bool] = {}
    for word in _words(" ".join(EVERY_SUPPORTED if word == "all" else word for word in words)):
        match = re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])a?(\+ptx)?", word)
        if not match or (capability := int(match[1] + match[2])) < OLDEST:
            raise BuildError(
                f"CUDAKERN_ARCHS has {word!r}; it takes compute capabilities from 8.0 up, "
                'such as "9.0" or "8.6 9.0+PTX", or just "all" or "none"'
            )
        wants_ptx[capability] = wants_ptx.get(capability, False) or bool(match[3])
    return tuple(sorted(Architecture(*item) for item in wants_ptx.items()))


def _default_architectures() -> list[str]:
    """This machine's GPUs, with PTX for those that follow them."""
    if not (found := gpus_found()):
        return ["all"]
    if found[-1] < OLDEST:
        raise BuildError(
            f"This machine's GPU has compute capability {found[-1] / 10}, and cudakern needs 8.0 "
            "(Ampere) or later. Set CUDAKERN_ARCHS=none for CPU tensors alone, or "
            "CUDAKERN_ARCHS=all to build for another machine."
        )
    return [*(str(each) for each in found if each >= OLDEST), f"{found[-1]}+ptx"]


def gpus_found() -> list[int]:
    """Their compute capabilities, the oldest first."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        output = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    found = re.findall(r"^[0-9]+\.[0-9]$", output.stdout, re.MULTILINE)
    return sorted({int(word.replace(".", "")) for word in found})
