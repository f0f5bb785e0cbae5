"""TriMul's suites. In each, the ratio is the peer's time over ours."""

from collections.abc import Sequence
from functools import partial

from cudakern.bench import memory, parsing, sharded, speed
from cudakern.bench.figures import SPEED, largest, mean, reduced, summary
from cudakern.bench.speed import Row
from cudakern.bench.suite import Suite, texts
from cudakern.bench.trimul import cases, layer, leaderboard
from cudakern.bench.trimul.shape import Shape

_texts = partial(texts, "trimul:")
_cases = partial(parsing.cases, prefix="trimul:")

_SLOWDOWN = {"largest_time_over_peer": reduced(lambda ratios: 1 / min(ratios))} | SPEED
_MEMORY = {"largest_memory": largest("memory"), "largest_peer_memory": largest("peer_memory")}

_loop_suite = partial(
    Suite,
    measure=speed.loop_and_host_row,
    summarise=summary(**SPEED, largest_host_us=largest("host_us")),
)
_memory_suite = partial(
    Suite, measure=memory.memory_row, summarise=summary(**_MEMORY), plotted="memory"
)


def _by_setting(rows: Sequence[Row]) -> Row:
    ratios: dict[str, list[float]] = {}
    for row in rows:
        ratios.setdefault(Shape.parse(row["case"]).setting, []).append(row["ratio"])
    return {f"lowest_{name}": min(each) for name, each in ratios.items()} | summary(**SPEED)(rows)


def _times_the_floor(rows: Sequence[Row]) -> float | None:
    time, floor = mean("us")(rows), mean("floor_us")(rows)
    return time / floor if time and floor else None


_LENGTHS = "128 256 384 512 701 1024 2048"
_OTHER_WIDTHS = "384,32 384,96 384,100 384,192 384,512 384,384/256"
_UNEQUAL_WIDTHS = "384,64/128 384,256/128 384,384/128 384,768/128"
_LEADERBOARD = "2x256 768 2x256,384/128 512 1024 768,384/128 1024,384/128"
_NEIGHBOURS = {255: 256, 257: 256, 383: 384, 513: 512, 701: 704, 1023: 1024, 1025: 1024}

SUITES = {
    "trimul": Suite(
        "bf16 at widths 128 and 256 against cuEquivariance, device time",
        _cases(f"{_LENGTHS} 3072 512,256", ",cueq"),
    ),
    "trimul-more": Suite(
        "the same at other lengths, in both directions",
        _cases("150 230,incoming 340 470,incoming 620 900,incoming 1300 1900,incoming", ",cueq")
        + _cases("140,256,incoming 300,256 600,256,incoming 1100,256 1700,256,incoming", ",cueq"),
    ),
    "trimul-loop": _loop_suite(
        "bf16 at width 128 against cuEquivariance, loop time, and our host time",
        _cases(_LENGTHS, ",cueq"),
    ),
    "trimul-narrow": Suite(
        "bf16 at width 64 against cuEquivariance, device time", _cases("512,64 4x384,64", ",cueq")
    ),
    "trimul-dtypes": Suite(
        "fp16, fp32 weights, autocast and TF32 on and off against cuEquivariance, device time",
        _cases("384 701 1024", ",fp16,cueq ,mixed,cueq ,autocast,cueq ,tf32,cueq ,fp32,cueq"),
        summarise=_by_setting,
    ),
    "trimul-widths": Suite(
        "other widths against eager PyTorch, device time",
        _cases(_OTHER_WIDTHS, ",bf16 ,tf32 ,fp32") + _cases(_UNEQUAL_WIDTHS),
        summarise=_by_setting,
    ),
    "trimul-eager": Suite(
        "the common widths against eager PyTorch, device time",
        _cases("128 256 512 512,incoming 701 1024 512,64 512,256 512,fp16 512,tf32"),
    ),
    "trimul-incoming": Suite(
        "incoming against our outgoing, device time",
        [
            cases.against_ours_without("incoming", text)
            for text in _texts(f"{_LENGTHS} 3072 512,256 512,64 4x384,64")
            + _texts("384 701 1024", ",fp16 ,mixed ,autocast ,tf32 ,fp32")
        ],
        summarise=summary(**_SLOWDOWN),
    ),
    "trimul-layer": Suite(
        "transformers' ESMFold layer, accelerated, against our plain call, device time",
        [
            layer.case(text)
            for text in _texts("128 384 701 1024 512,64 512,256 701,incoming", ",bias")
            + _texts("701", ",fp16,bias ,autocast,bias ,tf32,bias")
        ],
        summarise=summary(**_SLOWDOWN),
    ),
    "trimul-odd": Suite(
        "odd N against our call at the round N beside it, device time",
        [cases.against_neighbour(*_texts(f"{odd} {even}")) for odd, even in _NEIGHBOURS.items()],
        summarise=summary(**_SLOWDOWN),
    ),
    "trimul-gpumode": Suite(
        "the GPU MODE leaderboard's shapes against eager PyTorch, loop time",
        _cases(_LEADERBOARD, ",gpumode"),
        speed.loop_row,
        summary(
            geometric_mean_us=mean("us"),
            floor_us=mean("floor_us"),
            times_the_floor=_times_the_floor,
            **SPEED,
        ),
    ),
    "trimul-gpumode-tolerance": Suite(
        "the GPU MODE leaderboard's tolerance, on every element",
        _cases(f"32 2x64,256/128 128,768/128 512,768/128 {_LEADERBOARD}", ",gpumode")
        + _cases("32 2x64,256/128 256 768,384/128 512,768/128", ",gpumode,cauchy"),
        leaderboard.tolerance_row,
        summary(largest_share_of_tolerance=largest("share_of_tolerance")),
        plotted="share_of_tolerance",
    ),
    "trimul-memory": _memory_suite(
        "peak memory against cuEquivariance, output included, in sizes of x",
        _cases("512 513 701 701,incoming 701,fp16 1024 2048 512,64 512,256", ",cueq"),
    ),
    "trimul-inplace": Suite(
        "inplace=True against our plain call: device time, and memory beside x in sizes of x",
        [
            cases.against_ours_without("inplace", text)
            for text in _texts("2048 2048,incoming", " ,residual")
        ],
        memory.time_and_memory_row,
        summary(**_MEMORY, **_SLOWDOWN),
    ),
    "trimul-training": _loop_suite(
        "forward + backward against cuEquivariance, loop time, and our host time",
        _cases("384 768 384,autocast 768,autocast 384,64 768,64 384,256 768,256", ",train,cueq"),
    ),
    "trimul-training-memory": _memory_suite(
        "peak memory of forward + backward against cuEquivariance, in sizes of x",
        _cases("384 768 701,incoming 384,autocast 768,64 384,256", ",train,cueq"),
    ),
    "trimul-training-more": _loop_suite(
        "forward + backward at odd N, incoming, frozen, fp16 and TF32 against cuEquivariance, "
        "loop time",
        _cases("701 768,incoming 768,frozen 768,fp16 768,tf32", ",train,cueq"),
    ),
    "trimul-training-sharded": sharded.suite("call", _cases("768 768,train 701,incoming,train")),
}

DEMO = _cases("384 301,64,incoming,fp16,bias 384,tf32")
DEMO_ON_CPU = _cases("24,32 2x17,32/16,incoming,fp16,hidden,bias")
