"""Cases of the convolutions, `batch_norm` and `max_pool2d`."""

import math
from functools import partial

import torch

import cudakern as ck
from tests import conv_oracle
from tests.conv_oracle import ACTIVATIONS, CORNERS, Case, Inputs
from tests.fuzz.draw import FLOATS, Trial
from tests.max_pool_oracle import assert_pooled

_STATISTICS = ("norm_running_mean", "norm_running_var")


def conv(draw):
    return _convolution(draw, _dense(draw))


def depthwise(draw):
    taps, stride = draw.choice([(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)])
    batch, channels, *size = draw.sizes(16, 400, 60, 60, work=1 << 21)
    channels, padding = max(channels, 1), draw.choice([taps // 2] * 3 + [0, 1, taps])
    size = tuple(max(each, taps) for each in size)
    layer = channels, channels, size, taps, stride, padding
    return _convolution(draw, Case(2, batch, *layer, groups=channels, **_storage(draw)))


def batch_norm(draw):
    dims, dtype = draw.choice([0, 1, 2, 2, 2, 3]), draw.choice(FLOATS)
    batch, channels, *size = draw.sizes(300, 700, *[60] * dims, work=1 << 22)
    x = conv_oracle.surrounded(
        (batch, max(channels, 1), *size), dtype, draw.device, draw.chance(0.6)
    )
    is_training = x[:, 0].numel() > 1 and draw.chance(0.6)
    norm = conv_oracle.make_norm(x.shape[1], _vector_dtype(draw, dtype), draw.device, is_training)
    absent = ["weight", "bias"] + ["running_mean"] * is_training
    norm = norm._replace(**{name: None for name in absent if draw.chance(0.2)})
    norm = norm._replace(running_var=None) if norm.running_mean is None else norm
    residual = torch.randn_like(x) if draw.chance(0.4) else None
    activation = draw.choice([None, None, *ACTIVATIONS])
    return _trial(draw, None, Inputs(x, None, None, residual, norm, activation))


def max_pool2d(draw):
    window = draw.choice([(2, 2), (3, 3), (3, 3), (draw.randint(1, 5), draw.randint(1, 5))])
    stride = draw.choice([2, 2, 1, (draw.randint(1, 4), draw.randint(1, 4))])
    padding = tuple(draw.choice([0, taps // 2]) for taps in window)
    dilation = draw.choice([1, 1, 1, 2])
    batch, channels, *size = draw.sizes(8, 200, 70, 70, work=1 << 18)
    size = [max(each, taps * dilation) for each, taps in zip(size, window, strict=True)]
    shape = (batch, max(channels, 1), *size)[draw.chance(0.1) :]
    values = conv_oracle.surrounded(shape, draw.choice(FLOATS), draw.device, draw.chance(0.6))
    # Whole numbers bring ties.
    x = draw.laid_out(values.round() if draw.chance(0.3) else values)
    options = window, stride, padding, dilation, draw.chance(0.3)
    pooled = torch.nn.functional.max_pool2d(x.to("meta"), *options)
    upstream = draw.laid_out(torch.empty_like(pooled, device=draw.device).random_(1, 8))

    def check(result, gradients):
        assert_pooled(result, gradients.get("x"), x, upstream, options)

    wanted = draw.some("x")
    return Trial(options, lambda x: ck.max_pool2d(x, *options), {"x": x}, check, upstream, wanted)


def _dense(draw):
    dims = draw.choice([1, 2, 2, 2, 2, 3])

    def along(*values):
        first = draw.choice(values)
        return tuple(draw.choice(values) if draw.chance(0.2) else first for _ in range(dims))

    taps = along(1, 1, 2, 3, 3, 3, 3, *([4, 5, 7, 11] if dims < 3 else []))
    stride, dilation = along(1, 1, 1, 1, 2, 2, 2, 3, 4, 9), along(1, 1, 1, 1, 1, 2, 3)
    groups = draw.choice([1] * 8 + [2, 3, 4, 32])
    most = [2000, 70, 16][dims - 1]
    work = (1 << 30) // math.prod(taps) // groups
    batch, c, k, *size = draw.sizes(16, 512 // groups, 512 // groups, *[most] * dims, work=work)
    c = draw.randint(1, 4) if draw.chance(0.15) else c
    spans = [(r - 1) * gap + 1 for r, gap in zip(taps, dilation, strict=True)]
    padding = tuple(draw.choice([0, span // 2, span // 2, draw.randint(0, span)]) for span in spans)
    extra = {}
    if dims == 2 and draw.chance(0.2):
        size = [
            max(-(-n // step), 1 + 2 * pad)
            for n, step, pad in zip(size, stride, padding, strict=True)
        ]
        extra = {"transposed": True, "output_padding": tuple(map(draw.randrange, stride))}
    else:
        size = [
            max(n, span - 2 * pad, 1) for n, span, pad in zip(size, spans, padding, strict=True)
        ]
        padding = "same" if max(stride) == 1 and draw.chance(0.15) else padding
    channels = max(c, 1) * groups, max(k, 1) * groups
    layer = tuple(size), taps, stride, padding, dilation, groups
    return Case(dims, batch, *channels, *layer, **extra, **_storage(draw))


def _storage(draw):
    return {"dtype": draw.choice(FLOATS), "channels_last": draw.chance(0.75)}


def _vector_dtype(draw, dtype):
    return draw.choice([dtype, torch.promote_types(dtype, torch.float32)])


def _convolution(draw, case):
    batch, _, *size = case.result_shape
    norms = [None] * 4 + ["eval"] + ["training"] * (batch * math.prod(size) > 1)
    inputs = conv_oracle.make_inputs(
        case,
        draw.device,
        bias=draw.chance(0.4),
        residual=draw.chance(0.25),
        norm=draw.choice(norms),
        activation=draw.choice(list(ACTIVATIONS)) if draw.chance(0.4) else None,
        vector_dtype=_vector_dtype(draw, case.dtype),
    )
    return _trial(draw, case, inputs)


def _trial(draw, case, inputs):
    norm, switches = inputs.norm, partial(conv_oracle.tf32, draw.chance(0.7))
    has_statistics = norm is not None and norm.running_mean is not None
    statistics = dict(zip(_STATISTICS, norm, strict=False)) if has_statistics else {}
    tensors = {name: draw.laid_out(each) for name, each in inputs.differentiable().items()}
    wanted = draw.some(tensors)
    tensors |= {name: draw.laid_out(each, expands=False) for name, each in statistics.items()}
    inputs = inputs.having(**tensors)
    before = inputs.having(**{name: tensors[name].clone() for name in statistics})
    written = list(statistics) if has_statistics and norm.training else []
    upstream = None
    if wanted:
        with switches():
            upstream = conv_oracle.make_upstream(case, inputs)
        upstream = draw.laid_out(upstream, expands=inputs.activation not in CORNERS)

    def call(**tensors):
        return conv_oracle.ours(case, inputs.having(**tensors))

    def check(result, gradients):
        conv_oracle.assert_forward(result, case, before, rule=False)
        if written:
            conv_oracle.assert_statistics(inputs.norm, case, before)
        if gradients:
            conv_oracle.assert_gradients(gradients, case, before, upstream, rule=False)

    options = str(case), inputs.activation, norm and norm.training
    return Trial(options, call, tensors, check, upstream, wanted, written, switches)
