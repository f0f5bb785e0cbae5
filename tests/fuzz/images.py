"""Draws the fuzz cases of the convolutions, `batch_norm` and `max_pool2d`."""

import math
from functools import partial

import torch

import cudakern as ck
from tests.conv import implementations
from tests.conv import oracle as conv_oracle
from tests.conv.cases import Case
from tests.conv.inputs import Inputs, make_inputs
from tests.fixtures.activations import ACTIVATIONS, CORNERS
from tests.fixtures.cudnn_flags import conv_tf32
from tests.fixtures.guards import surrounded
from tests.fuzz import non_finite, values
from tests.fuzz.draw import FLOATS, Trial
from tests.norm.inputs import make_norm
from tests.pool.oracle import assert_pooled

_STATISTICS = ("norm_running_mean", "norm_running_var")


def conv(draw):
    return _convolution(draw, _narrow_groups(draw) if draw.chance(0.12) else _dense(draw))


def depthwise(draw):
    """Each group has one input channel. Many cases are the usual small square filters."""
    if draw.chance(0.6):
        return _convolution(draw, _any_depthwise(draw))
    taps, stride = draw.choice([(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)])
    batch, channels, *size = draw.sizes(16, 400, 60, 60, work=1 << 21)
    channels, padding = max(channels, 1), draw.choice([taps // 2] * 3 + [0, 1, taps])
    size = tuple(max(each, taps) for each in size)
    layer = channels, channels, size, taps, stride, padding
    return _convolution(draw, Case(2, batch, *layer, groups=channels, **_storage(draw)))


def batch_norm(draw):
    dims, dtype = draw.choice([0, 1, 2, 2, 2, 3]), draw.choice(FLOATS)
    batch, channels, *size = draw.sizes(300, 700, *[60] * dims, work=1 << 22)
    x = surrounded((batch, max(channels, 1), *size), dtype, draw.device, draw.chance(0.6))
    is_training = x[:, 0].numel() > 1 and draw.chance(0.6)
    norm = make_norm(x.shape[1], _vector_dtype(draw, dtype), draw.device, is_training)
    absent = ["weight", "bias"] + ["running_mean"] * is_training
    norm = norm._replace(**{name: None for name in absent if draw.chance(0.2)})
    norm = norm._replace(running_var=None) if norm.running_mean is None else norm
    residual = torch.randn_like(x) if draw.chance(0.4) else None
    activation = draw.choice([None, None, *ACTIVATIONS])
    values.choose_kind(draw, "cancelling", "cancelling")
    return _trial(draw, None, Inputs(x, None, None, residual, norm, activation))


def max_pool2d(draw):
    window = draw.choice([(2, 2), (3, 3), (3, 3), (draw.randint(1, 5), draw.randint(1, 5))])
    stride = draw.choice([2, 2, 1, (draw.randint(1, 4), draw.randint(1, 4))])
    padding = tuple(draw.choice([0, taps // 2]) for taps in window)
    dilation = draw.choice([1, 1, 1, 2])
    batch, channels, *size = draw.sizes(8, 200, 70, 70, work=1 << 18)
    size = [max(each, taps * dilation) for each, taps in zip(size, window, strict=True)]
    shape = (batch, max(channels, 1), *size)[draw.chance(0.1) :]
    x = surrounded(shape, draw.choice(FLOATS), draw.device, draw.chance(0.6))
    x = draw.laid_out(x.round() if draw.chance(0.3) else x)  # whole numbers bring ties
    values.choose_kind(draw)
    values.structure(draw, {"x": x}, channels=-3)
    if draw.chance(non_finite.SHARE):
        non_finite.plant(draw, {"x": x})
    options = window, stride, padding, dilation, draw.chance(0.3)
    pooled = torch.nn.functional.max_pool2d(x.to("meta"), *options)
    upstream = draw.laid_out(torch.empty_like(pooled, device=draw.device).random_(1, 8))

    def check(result, gradients):
        assert_pooled(result, gradients.get("x"), x, upstream, options)

    wanted = draw.some("x")
    return Trial(options, lambda x: ck.max_pool2d(x, *options), {"x": x}, check, upstream, wanted)


def _dense(draw):
    dims = draw.choice([1, 2, 2, 2, 2, 3])
    along = partial(_along, draw, dims)
    taps = along(1, 1, 2, 3, 3, 3, 3, *([4, 5, 7, 11] if dims < 3 else []))
    stride, dilation = along(1, 1, 1, 1, 2, 2, 2, 3, 4, 9), along(1, 1, 1, 1, 1, 2, 3)
    groups = draw.choice([1] * 8 + [2, 3, 4, 32])
    most = [2000, 70, 16][dims - 1]
    work = (1 << 30) // math.prod(taps) // groups
    batch, c, k, *size = draw.sizes(16, 512 // groups, 512 // groups, *[most] * dims, work=work)
    c = draw.randint(1, 4) if draw.chance(0.15) else c
    channels = max(c, 1) * groups, max(k, 1) * groups
    is_transposed = dims == 2 and draw.chance(0.2)
    return _padded(draw, batch, channels, size, taps, stride, dilation, groups, is_transposed)


def _narrow_groups(draw):
    """A layer like ResNeXt's, which has a kernel of its own."""
    width, stride = draw.choice([8, 16, 32]), draw.choice([1, 1, 1, 2])
    batch, pairs, *size = draw.sizes(16, 8, 70, 70, work=1 << 15)
    groups = 2 * max(pairs, 1)
    layer = width * groups, width * groups, tuple(max(each, 3) for each in size), 3, stride
    return Case(2, batch, *layer, draw.choice([1, 1, 0, 2]), groups=groups, **_storage(draw))


def _any_depthwise(draw):
    dims = draw.choice([1, 1, 2, 2, 2, 3])
    along = partial(_along, draw, dims)
    usual = [[2, 3, 4, 4, 15, 31], [1, 2, 3, 5, 9, 11], [1, 2, 3, 3]][dims - 1]
    taps = along(*usual, *draw.choices(range(1, [130, 32, 8][dims - 1]), k=2))
    stride, dilation = along(1, 1, 1, 1, 2, 2, 3, 4, 9), along(1, 1, 1, 1, 2, 3, 6)
    longest = [3000, 70, 16][dims - 1]
    dilation = tuple(min(gap, longest // r) for r, gap in zip(taps, dilation, strict=True))
    multiplier = draw.choice([1, 1, 1, 1, 2, 3, draw.size(64, least=1)])
    is_transposed = dims == 2 and draw.chance(0.2)
    size = draw.sizes(*[longest] * dims, work=1 << 20)
    pixels = math.prod(n + r * gap for n, r, gap in zip(size, taps, dilation, strict=True))
    work = min(1 << 22, (1 << 28) // math.prod(taps)) // (multiplier * pixels)
    work = work if draw.device == "cuda" else work >> 6
    # In float64, PyTorch transposes a group at a time.
    batch, groups = draw.size(8), draw.size(16 if is_transposed else 400)
    batch, groups = min(batch, 1 + work // max(groups, 1)), min(groups, work)
    groups = 1 if draw.chance(0.15) else max(groups, 1)
    channels = (groups, groups * multiplier)[:: -1 if draw.chance(0.15 + is_transposed / 3) else 1]
    return _padded(draw, batch, channels, size, taps, stride, dilation, groups, is_transposed)


def _along(draw, dims, *choices):
    first = draw.choice(choices)
    return tuple(draw.choice(choices) if draw.chance(0.2) else first for _ in range(dims))


def _padded(draw, batch, channels, size, taps, stride, dilation, groups, is_transposed):
    """The case, with a padding, and a size that fits it."""
    spans = [(r - 1) * gap + 1 for r, gap in zip(taps, dilation, strict=True)]
    padding = tuple(draw.choice([0, span // 2, span // 2, draw.randint(0, span)]) for span in spans)
    extra = {}
    if is_transposed:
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
    layer = tuple(size), taps, stride, padding, dilation, groups
    return Case(len(taps), batch, *channels, *layer, **extra, **_storage(draw))


def _storage(draw):
    return {"dtype": draw.choice(FLOATS), "channels_last": draw.chance(0.75)}


def _vector_dtype(draw, dtype):
    return draw.choice([dtype, torch.promote_types(dtype, torch.float32)])


def _convolution(draw, case):
    batch, _, *size = case.result_shape
    kind = values.choose_kind(draw, "cancelling", "closed")
    norms = [None] * (1 if kind == "cancelling" else 4)
    norms += ["eval"] + ["training"] * (batch * math.prod(size) > 1)
    activation = draw.choice(list(ACTIVATIONS)) if draw.chance(0.4) else None
    inputs = make_inputs(
        case,
        draw.device,
        bias=draw.chance(0.4) or kind in ("cancelling", "closed"),
        residual=draw.chance(0.25),
        norm=draw.choice(norms),
        activation=draw.choice(["sigmoid", "silu"]) if kind == "closed" else activation,
        vector_dtype=_vector_dtype(draw, case.dtype),
    )
    return _trial(draw, case, inputs)


def _trial(draw, case, inputs):
    norm, allows_tf32 = inputs.norm, draw.chance(0.7)
    has_statistics = norm is not None and norm.running_mean is not None
    statistics = dict(zip(_STATISTICS, norm, strict=False)) if has_statistics else {}
    tensors = {name: draw.laid_out(each) for name, each in inputs.differentiable().items()}
    wanted = draw.some(tensors)
    tensors |= {name: draw.laid_out(each, expands=False) for name, each in statistics.items()}
    inputs = inputs.having(**tensors)
    upstream = conv_oracle.make_upstream(case, inputs._replace(activation=None)) if wanted else None
    _structure(draw, case, inputs, upstream)
    before = inputs.having(**{name: tensors[name].clone() for name in statistics})
    written = list(statistics) if has_statistics and norm.training else []
    if wanted:
        if has_corners := inputs.activation in CORNERS:
            with conv_tf32(allows_tf32):
                upstream *= conv_oracle.make_upstream(case, inputs) != 0
        upstream = draw.laid_out(upstream, expands=not has_corners)

    def call(**tensors):
        return implementations.ours(case, inputs.having(**tensors))

    def check(result, gradients):
        rounds = {name: allows_tf32 and _may_round(case, inputs, name) for name in [None, *wanted]}
        with conv_tf32(rounds[None]):
            conv_oracle.assert_forward(result, case, before, rule=False)
            if written:
                conv_oracle.assert_statistics(inputs.norm, case, before)
        for allowed in (False, True):
            if some := {name: each for name, each in gradients.items() if rounds[name] == allowed}:
                with conv_tf32(allowed):
                    conv_oracle.assert_gradients(some, case, before, upstream, rule=False)

    def formula(**tensors):
        return _reach(case, inputs.having(**tensors))

    options = str(case), inputs.activation, norm and norm.training, "TF32" * allows_tf32
    trial = Trial(options, call, tensors, check, upstream, wanted, written)
    tf32_flags = partial(conv_tf32, allows_tf32)
    return trial._replace(
        tf32_flags=tf32_flags, formula=formula, keeps_infinities=not inputs.activation
    )


def _may_round(case, inputs, gradient):
    """Whether TF32 may reach that gradient, or for None the result.

    A filter with one channel is exact in all three passes. So is a transposed pass whose groups
    have one input channel, though in the backward pass what it takes may have been rounded.
    """
    if case is None or case.weight_shape[1] == 1:
        return False
    is_alone = gradient == "x" and not (inputs.norm or inputs.activation)
    is_transposed = gradient is None if case.transposed else is_alone
    return not (is_transposed and case.weight_shape[0] == case.groups)


def _structure(draw, case, inputs, upstream):
    x, weight, bias, _, norm, _ = inputs
    others = {name: each for name, each in inputs.differentiable().items() if name != "x"}
    main = {"x": x, "weight": others.pop("weight", None), "upstream": upstream}
    values.structure(draw, main, others, channels=1, is_product=weight is not None)
    if draw.kind == "closed":
        last = bias if norm is None else norm.bias
        values.add(last, values.closing(draw, last.shape, x.device))
    if draw.kind != "cancelling" or not x.numel():
        return
    draw.notes.append(f"by {values.add_offsets(draw, x, 1)}")
    if norm and norm.training:  # the batch's own mean cancels them
        return
    y = implementations.exactly(case, Inputs(x, weight, bias))
    var, mean = torch.var_mean(y, [0, *range(2, y.dim())], correction=0)
    if norm is None:
        values.add(bias, -mean)
        return
    values.assign(norm.running_var, var)
    if norm.bias is None or draw.chance(0.5):
        values.assign(norm.running_mean, mean)
    else:
        gain = (var + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
        values.add(norm.bias, (norm.running_mean - mean) * gain)


def _reach(case, inputs):
    """Zero padding times what is not finite may be NaN, as in PyTorch.

    So a weight may reach all of its channel in the result and in x's gradient. And a pixel on the
    coarse side of the filter may reach all of its taps in the weight's gradient.
    """
    x, weight, *_ = inputs
    y = x
    if case:
        to_channels = (-1, *[1] * case.dims)
        coarse = weight.flatten(1).sum(1).view(to_channels)
        fine = weight.detach().unflatten(0, (case.groups, -1)).flatten(3).sum((1, 3))
        of_y, of_x = (fine.view(to_channels), coarse)[:: 1 if case.transposed else -1]
        y = implementations.pytorchs(case, Inputs(*inputs[:3])) + of_y
        if x.requires_grad:
            x.register_hook(lambda grad: grad + of_x.detach())
        if weight.requires_grad and case.transposed:
            weight.register_hook(lambda grad: grad + x.detach().sum((0, 2, 3)).view(-1, 1, 1, 1))
    y = implementations.pytorchs(None, inputs._replace(x=y, activation=None))
    return y.sin() if inputs.activation else y
