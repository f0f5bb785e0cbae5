"""The suites of triangle attention, the transition, `pair_bias`, the MSA's ops and whole blocks."""

from functools import partial

from cudakern.bench import bandwidth, parsing, sharded, speed, timing
from cudakern.bench.figures import SPEED, largest, lowest, mean, summary
from cudakern.bench.pairwise import blocks
from cudakern.bench.suite import Suite

_mean, _averaging = (
    partial(parsing.cases, prefix=f"{kind}:") for kind in ("outer-product", "pair-averaging")
)
_core, _layer, _transition, _pair_bias = (
    partial(parsing.cases, prefix=f"{kind}:")
    for kind in ("attention", "attention-layer", "transition", "pair-bias")
)
_blocks = partial(parsing.cases, prefix="pairformer:")
_short_suite = partial(Suite, measure=partial(speed.device_row, rounds=timing.FEW_ROUNDS))
_memory_suite = partial(
    Suite,
    measure=blocks.memory_row,
    summarise=summary(largest_share_of_peer=largest("share_of_peer")),
    plotted="share_of_peer",
)

_TRUNKS = "boltz protenix openfold3"
_OF_TRUNKS = ":(boltz|protenix|openfold3),"

SUITES = {
    "attention": Suite(
        "triangle attention's core against cuEquivariance, device time",
        _core("384 701 768 1024 384,tf32 384,fp32", ",cueq"),
        summarise=summary(
            geometric_mean_bf16=mean(where=r":\d+,cueq"),
            lowest_bf16=lowest(where=r":\d+,cueq"),
            tf32=mean(where="tf32"),
            fp32=mean(where="fp32"),
            largest_noise=largest("noise"),
        ),
    ),
    "attention-more": _short_suite(
        "the core with other heads, strides, biases and masks against cuEquivariance, device time",
        _core("384,d16 384,d24 384,d48 384,d64 384,h8 384,fp16 384,autocast 200 256 513", ",cueq")
        + _core("384 701", ",strided,bias16,cueq ,bias16,cueq ,padded,cueq ,nomask,cueq"),
    ),
    "attention-layer": _short_suite(
        "the whole layer against PyTorch around cuEquivariance's core, device time",
        _layer("384 768", ",cueq ,ending,cueq")
        + _layer("384,autocast,residual 384,tf32 384,fp32 701 768,residual,inplace", ",cueq")
        + _layer("384,c64,d16 384,c64 384,c256,h8", ",cueq"),
    ),
    "transition": _short_suite(
        "the transition against eager PyTorch, device time",
        _transition("384 768 384,residual 384,autocast,residual 384,tf32 384,fp32 384,relu")
        + _transition("384,c64 384,c64,e2 384,c256 384,c48 384,c100 384,c384 384,c384,fp32"),
    ),
    "pair-bias": bandwidth.suite(
        "pair_bias against eager PyTorch and against a copy, device time",
        _pair_bias("384 701 768 768,autocast 768,tf32 768,h4 768,c256"),
        bandwidth.traffic_share_row,
    ),
    "msa": _short_suite(
        "the outer product mean and pair-weighted averaging against eager PyTorch, device time",
        _mean("384 768 401,m2000,autocast 384,tf32 384,m128,train")
        + _averaging("384 768 401,m2000,autocast 384,d8,tf32 384,m128,train"),
    ),
    "attention-training": _short_suite(
        "forward + backward of the core and the layer against cuEquivariance, device time",
        _core("384 768 701 384,padded 384,d64 384,fp16 384,tf32", ",train,cueq")
        + _core("384,fp32", ",train")  # cuEquivariance has no exact backward pass
        + _layer("384 768 768,ending 701,autocast,residual", ",train,cueq"),
    ),
    "transition-training": _short_suite(
        "forward + backward of the transition and pair_bias against eager PyTorch, device time",
        _transition("384 384,autocast,residual 384,frozen 384,tf32 384,fp32 384,c256", ",train")
        + _transition("384,relu 384,c64", ",train")
        + _pair_bias("384 384,autocast", ",train"),
    ),
    "pairformer": Suite(
        "a block after accelerate against the same with cuEquivariance, and ESMFold2's against "
        'accelerate(only="trimul"), wall time',
        _blocks(_TRUNKS, ",200 ,400 ,800 ,1500")
        + _blocks("protenix2", ",400 ,800")
        + _blocks("esmfold2", ",200 ,400 ,800 ,1500"),
        summarise=summary(
            geometric_mean=mean(where=_OF_TRUNKS),
            lowest_ratio=lowest(where=_OF_TRUNKS),
            protenix2=mean(where="protenix2"),
            esmfold2=mean(where="esmfold2"),
            largest_noise=largest("noise"),
        ),
    ),
    "pairformer-memory": _memory_suite(
        "blocks' peak memory after accelerate against that with cuEquivariance, in sizes of z",
        _blocks(f"{_TRUNKS} protenix2", ",800"),
    ),
    "pairformer-training": Suite(
        "a checkpointed block's forward + backward against the same with cuEquivariance, wall time",
        _blocks(_TRUNKS, ",384,train ,640,train"),
    ),
    "pairformer-training-memory": _memory_suite(
        "the peak memory of those steps, in sizes of z", _blocks(_TRUNKS, ",384,train ,640,train")
    ),
    "pairformer-sharded": sharded.suite(
        "block", parsing.cases("384 384,train 401,train", prefix="pairformer-block:")
    ),
    "pairformer-portable": Suite(
        "a block on the portable variants against the same with cuEquivariance, wall time",
        _blocks("boltz,400,portable"),
        summarise=summary(**SPEED),
    ),
}

DEMO = {
    "attention": _core("256,strided"),
    "self_attention": _layer("256,ending,autocast,residual"),
    "transition": _transition("384"),
    "projection": _pair_bias("384"),
    "msa": _mean("256,m512") + _averaging("256,m512"),
}
DEMO_ON_CPU = [
    *_core("24,d16"),
    *_layer("17,c32,d8,ending"),
    *_transition("17,c32"),
    *_pair_bias("17,c32"),
    *_mean("17,m5,d8"),
    *_averaging("17,m5,d8"),
]
