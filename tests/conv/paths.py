"""Convolutions that between them take every path through the conv family's kernels."""

import dataclasses
from typing import NamedTuple

import torch

from cudakern.dispatch.explain import query_of_call
from cudakern.ops.conv.functions import convolve
from cudakern.ops.conv.operators import conv_weight_grad
from cudakern.selection.choice import Choice
from tests.conv.cases import Case, case_of, transpose_of
from tests.conv.inputs import Inputs, make_inputs
from tests.fixtures.guards import surrounded

SETTINGS = {"bf16": torch.bfloat16, "f16": torch.float16, "tf32": torch.float32}


class Path(NamedTuple):
    case: Case
    epilogue: dict | None
    """The keywords of `make_inputs`; None for the weight's gradient."""

    def at(self, dtype):
        return self._replace(case=dataclasses.replace(self.case, dtype=dtype))

    def inputs(self, device):
        """For the weight's gradient, the result's gradient stands in the residual's place."""
        inputs = make_inputs(self.case, device, **self.epilogue or {})
        if self.epilogue is not None:
            return inputs
        grad = surrounded(self.case.result_shape, self.case.dtype, device, self.case.channels_last)
        return Inputs(inputs.x, inputs.weight, residual=grad)

    def call(self, inputs):
        """A function that `explain` follows, and its arguments."""
        case, (x, weight, bias, residual, norm, activation) = self.case, inputs
        if self.epilogue is None:
            return (
                conv_weight_grad,
                residual,
                x,
                weight.shape[2:],
                *case.geometry,
                case.channels_last,
            )
        return convolve, x, weight, bias, case.geometry, case.transposed, norm, residual, activation

    def choices(self, inputs):
        """Each variant that accepts the call, with each set of arguments that it offers."""
        return sorted(choice for _, choice in query_of_call(*self.call(inputs)).ranking)

    def stencil_choices(self, inputs):
        """What those variants offer, and each with a tiny tile, of which a block takes many."""
        offered = [each for each in self.choices(inputs) if "stencil" in each.variant]
        tiny = {"channels": 4, "rows": 1, "runs": 1, "adjacent": 1}
        return offered + sorted({Choice.of(each.variant, tiny) for each in offered})


_CASES = {
    "full tiles": case_of(128, 256, (16, 24), 1),
    "ragged tiles": case_of(72, 264, (13, 11), padding=1, batch=3),
    "many tiles": case_of(24, 136, (97, 91), 1, batch=9),
    "many halos": case_of(64, 64, (61, 67), padding=1, batch=20),
    "32 channels": case_of(32, 40, (9, 30), padding=(0, 1)),
    "16 channels": case_of(16, 8, (20, 9), 5, padding=3),
    "96 channels": case_of(96, 64, (9, 9), padding=2, dilation=2),
    "long sums": case_of(520, 72, (5, 6), padding=1),
    "one pixel": case_of(8, 8, (1, 1), 1, batch=1),
    "strided": case_of(64, 80, (15, 18), stride=2, padding=1),
    "strided 1x1": case_of(64, 128, (9, 12), 1, stride=2),
    "uneven": case_of(40, 24, (14, 17), (2, 5), stride=(3, 1), padding=(1, 2), dilation=(2, 1)),
    "odd channels": case_of(21, 37, (10, 11), padding=1),
    "nchw": case_of(48, 72, (12, 13), padding=1, channels_last=False),
    "1-D": case_of(64, 64, (333,), 3, padding=150, dilation=150),
    "1-D nchw": case_of(40, 48, (301,), 5, stride=2, channels_last=False),
    "3-D": case_of(32, 64, (5, 6, 7), padding=1),
    "3-D strided": case_of(64, 32, (6, 7, 8), (2, 3, 3), stride=(2, 1, 2), padding=(0, 1, 1)),
    "small groups": case_of(128, 128, (9, 10), padding=1, groups=32),
    "large groups": case_of(144, 400, (7, 8), padding=1, groups=2),
    "odd groups": case_of(15, 21, (7, 8), groups=3),
    "stem": case_of(3, 64, (37, 45), 7, stride=2, padding=3),
    "nchw stem": case_of(3, 24, (18, 21), padding=1, channels_last=False),
    "patches": case_of(3, 96, (40, 50), 10, stride=10),
    "1-D depthwise": case_of(80, 80, (99,), 4, padding=3, groups=80),
    **{
        f"depthwise {taps} at {stride}{name}": case_of(
            c, c, size, taps, stride=stride, padding=padding, groups=c, batch=batch
        )
        for taps, stride in [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]
        for name, c, size, padding, batch in [
            ("", 264, (23, 30), taps // 2, 5),
            (", odd", 13, (8, 9), (0, taps - 2), 2),
        ]
    },
    "long odd sums": case_of(131, 37, (5, 6), padding=1),
    "1-D stem": case_of(1, 40, (403,), 10, stride=5, padding=2),
    "3-D stem": case_of(3, 24, (5, 9, 11), stride=(1, 2, 2), padding=1),
    "3-D pointwise": case_of(136, 72, (3, 5, 7), 1, batch=3),
    "nchw pointwise": case_of(72, 136, (12, 22), 1, batch=3, channels_last=False),
    "nchw pointwise, odd": case_of(21, 37, (4, 10), 1, batch=5, channels_last=False),
    "groups of 8": case_of(80, 80, (9, 11), padding=1, groups=10, batch=3),
    "groups of 16, nchw": case_of(48, 48, (8, 9), padding=(0, 1), groups=3, channels_last=False),
    "groups of 32, strided": case_of(96, 96, (15, 18), stride=2, padding=1, groups=3),
    "many groups of 16": case_of(1024, 1024, (27, 57), padding=1, groups=64, batch=9),
    "many groups of 32": case_of(
        2048, 2048, (29, 28), stride=(2, 1), padding=1, groups=64, batch=9
    ),
}
_NCHW = {"channels_last": False}
# For the stencil variants alone.
_FILTERS = {
    "causal": case_of(24, 24, (515,), 4, padding=3, groups=24, **_NCHW),
    "31 taps": case_of(40, 40, (200,), 31, padding=15, groups=40),
    "taps in chunks": case_of(2, 2, (7100,), 7001, groups=2, **_NCHW),
    "vast dilation": case_of(8, 8, (9000,), padding=4000, dilation=4000, groups=8, **_NCHW),
    "long stride": case_of(1, 6, (2000,), 150, stride=64, padding=7, **_NCHW),
    "blur": case_of(3, 3, (45, 61), 11, groups=3, **_NCHW),
    "blur of dense pixels": case_of(3, 3, (45, 61), 11, padding=5, groups=3),
    "rows in chunks": case_of(8, 8, (40, 40), 37, padding=18, groups=8),
    "dilated": case_of(72, 72, (29, 33), padding=(12, 2), dilation=(12, 2), groups=72),
    "dilated and strided": case_of(
        6, 12, (31, 43), (4, 5), stride=(4, 6), padding=5, dilation=(2, 4), groups=6, **_NCHW
    ),
    "one column": case_of(16, 16, (70, 1), (5, 1), padding=(2, 0), groups=16, **_NCHW),
    "grey stem": case_of(1, 136, (30, 38), 7, stride=2, padding=3, **_NCHW),
    "few channels": case_of(3, 3, (19, 50), padding=1),
    "3-D filter": case_of(12, 12, (7, 6, 9), stride=(2, 1, 1), padding=1, groups=12),
    "many filter tiles": case_of(48, 48, (75, 90), 2, groups=48, batch=11),
}
_EPILOGUES = [
    {},
    {"bias": True, "residual": True, "activation": "relu"},
    {"norm": "training", "bias": True, "activation": "relu"},
]
_CURVES = ("relu6", "hardswish", "gelu", "gelu_tanh", "silu", "sigmoid", "quick_gelu")


def _paths(cases, more_epilogues=()):
    for number, (name, case) in enumerate(cases.items()):
        curved = {"norm": "eval", "residual": number % 2 == 0, "activation": _CURVES[number % 7]}
        epilogues = [*_EPILOGUES[: 2 if name == "one pixel" else 3], curved, *more_epilogues]
        # The case whose data gradient this is, but for an output padding.
        padding = tuple(number % each for each in case.each(case.stride))
        back = transpose_of(case, output_padding=padding)
        for index, epilogue in enumerate(epilogues):
            yield f"{name}, forward {index}", Path(case, epilogue)
            if (index + number) % 2 or case.stride != 1:
                yield f"{name}, transposed {index}", Path(back, epilogue)
        yield f"{name}, weight", Path(case, None)


PATHS = dict(_paths(_CASES))
FILTER_PATHS = dict(_paths(_FILTERS, [{"residual": True, "offset": 3, "gaps": True}]))
