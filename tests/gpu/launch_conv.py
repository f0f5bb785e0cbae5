"""Launches the conv, batch_norm and max_pool kernels: a program to run under compute-sanitizer.

    python -m tests.gpu.launch_conv [PART PARTS]

With PART, it runs every PARTS-th call from that one on.
"""

import collections
import functools
import itertools
import sys

import torch

import cudakern as ck
from cudakern.selection.choice import Choice
from cudakern.selection.registry import built_variants
from tests.conv.paths import FILTER_PATHS, PATHS, SETTINGS
from tests.fixtures.cudnn_flags import conv_tf32
from tests.fixtures.tensors import aligned_gpu_copy
from tests.fixtures.variants import runs_here
from tests.gpu import initcheck

# Roughly the most that rounding may cost, as a share of the result's norm.
TOLERANCE = 0.02
# Each takes what those before it refuse.
NORMS = (
    "batch_norm_cluster_sm90 cluster=3 lanes=2 threads=512",
    "batch_norm_cluster_sm90 cluster=1",
    "batch_norm_sweep",
)
# The arguments whose values are sizes, and so take no path of their own.
SIZES = ("lanes", "segments", "channels", "rows", "runs")


def assert_near(found, expected, note):
    error = (found.cpu().double() - expected.double()).norm()
    assert error <= TOLERANCE * expected.double().norm(), note


def launch_conv(path, choices):
    inputs = path.inputs("cpu")
    function, *arguments = path.call(inputs.map(aligned_gpu_copy))
    expected = function(*path.call(inputs)[1:])
    for choice in choices:
        with ck.force(str(choice)):
            assert_near(function(*arguments), expected, f"{choice} {path}")
    return [choice.variant for choice in choices]


def is_usable(choice):
    return choice.variant in built_variants() and runs_here(built_variants()[choice.variant])


def rereads_result(path):
    """Whether a norm or a copy follows the convolution itself."""
    if path.epilogue is None:
        return False
    is_staged = not path.case.channels_last or path.case.out_channels % 8
    return is_staged or path.epilogue.get("norm") == "training"


def conv_calls():
    """On each path, the choices that bring a variant together with an argument that is new to it.

    A path that brings none for Hopper's variants, or for the others, still gets one, in turn.
    """
    seen = set()
    for number, (setting, (name, given)) in enumerate(itertools.product(SETTINGS, PATHS.items())):
        is_few = name.startswith("many") or setting != "bf16"
        path = given.at(SETTINGS[setting])
        offered = [each for each in path.choices(path.inputs("meta")) if is_usable(each)]
        if initcheck.IS_ON and rereads_result(path):
            offered = [each for each in offered if "sm90" not in each.variant]
        chosen = []
        for choice in offered:
            flags = {(key, min(value, 2) if key == "split" else value) for key, value in choice[1]}
            kinds = {(choice.variant, each) for each in flags if each[0] not in SIZES}
            if not (kinds | {choice.variant}) <= seen:
                chosen.append(choice)
                seen |= kinds | {choice.variant}
        for is_hoppers in (False, True):
            alike = [each for each in offered if ("sm90" in each.variant) == is_hoppers]
            tuned = [each for each in alike if each.arguments]
            if tuned and set(alike).isdisjoint(chosen) and not (is_few and number % 7):
                chosen.append(tuned[number % len(tuned)])
        if chosen:
            yield functools.partial(launch_conv, path, chosen)


def stencil_calls():
    """On each of their own paths, one choice in one dtype, in turn."""
    small = [path for name, path in FILTER_PATHS.items() if not name.startswith("many")]
    for number, (given, dtype) in enumerate(zip(small, itertools.cycle(SETTINGS.values()))):
        path = given.at(dtype)
        offered = [each for each in path.stencil_choices(path.inputs("meta")) if is_usable(each)]
        yield functools.partial(launch_conv, path, [offered[number % len(offered)]])


def differentiated(function, *shapes, dtype, layout):
    """Runs a function and its gradients on both devices."""
    tensors = [torch.randn(shape).to(dtype) for shape in shapes]
    tensors = [each.to(memory_format=layout) if each.dim() == 4 else each for each in tensors]
    outcomes, grad = [], None
    for move in (torch.clone, aligned_gpu_copy):
        leaves = [move(each).requires_grad_() for each in tensors]
        result = function(*leaves)
        grad = torch.randn_like(result) if grad is None else grad
        outcomes.append([result.detach(), *torch.autograd.grad(result, leaves, move(grad))])
    for expected, found in zip(*outcomes, strict=True):
        assert_near(found, expected, f"{function} {shapes} {dtype} {layout}")


def launch_streaming(shape, dtype, layout):
    def norm(training, x, residual, weight, bias):
        running = [
            aligned_gpu_copy(each) if x.is_cuda else each
            for each in torch.ones(2, shape[1]).to(dtype)
        ]
        keywords = {"activation": "silu", "residual": residual}
        return ck.batch_norm(x, *running, weight, bias, training, **keywords)

    run = functools.partial(differentiated, dtype=dtype, layout=layout)
    choices = [each for each in map(Choice.parse, NORMS) if is_usable(each)]
    for count, training in itertools.product(range(len(choices)), (False, True)):
        with ck.force(*map(str, choices[count:])):
            run(functools.partial(norm, training), shape, shape, shape[1:2], shape[1:2])
    for window in [(3, 2, 1), (2,), (3, 1, 1, 2)]:
        run(lambda x, window=window: ck.max_pool2d(x, *window, ceil_mode=len(window) != 3), shape)
    return [*(choice.variant for choice in choices), "max_pool_window"]


def streaming_calls():
    shapes = [(3, 24, 9, 16), (2, 12, 6, 6), (2, 5, 7, 5)]
    layouts = [torch.channels_last, torch.contiguous_format]
    dtypes = [torch.bfloat16, torch.float32]
    for each in itertools.product(shapes, dtypes, layouts):
        yield functools.partial(launch_streaming, *each)


def main(part=0, parts=1):
    torch.manual_seed(0)
    counts = collections.Counter()
    with ck.tuning("off"), conv_tf32(True):
        for call in [*conv_calls(), *stencil_calls(), *streaming_calls()][part::parts]:
            counts.update(call())
    for name, count in sorted(counts.items()):
        print(f"{name}: {count} calls right")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
