"""The settings, widths and run-time arguments that each forward trimul variant accepts."""

import functools

import cudakern as ck
from cudakern import native
from cudakern.dispatch.explain import query_of_call
from cudakern.selection.choice import Choice
from cudakern.selection.selector import planned
from cudakern.selection.settings import Settings
from tests.fixtures.calls import SETTINGS
from tests.trimul.oracle import run

VARIANTS = ck.variants("trimul")
STAGED = [variant for variant in VARIANTS if variant.schedule != "plain"]
"""Those on the tensor cores."""

_SERVED = {
    "_bf16_": ["bf16", "autocast-bf16", "mixed", "bfloat16"],
    "_f16_": ["fp16", "tf32", "autocast-fp16"],
    "_f16x2_": ["ieee"],
    "_plain": list(SETTINGS),
}


def settings_of(variant):
    (served,) = [names for word, names in _SERVED.items() if word in variant.name]
    return [name for name in served if SETTINGS[name][0] in variant.dtypes]


def takes_any_view(variant):
    return variant.schedule not in ("fused", "stored")


def widths_of(variant):
    """(C, H) that fill its steps, and (C, H) that leave them ragged."""
    if takes_any_view(variant):
        return (192, 160) if variant.schedule == "streamed" else (32, 64), (100, 72)
    _, c, h = variant.tile
    return (c, h), (c - 24, h - 8)


def choice_of(variant, arguments):
    """The variant with those of the arguments that it has. Only Hopper's steer L2."""
    name, given = Choice.parse(f"{variant.name} {arguments}".strip())
    given = {key: value for key, value in given if key != "cached" or "sm90" in name}
    return str(Choice.of(name, given)) if variant in STAGED else name


def query_of(call):
    return run(call, functools.partial(query_of_call, ck.trimul))


def accepted(variant, call, argument, values=range(1, 13)):
    """Those values of a run-time argument with which it takes this call."""
    query = query_of(call)

    def fits(value):
        try:
            planned(query, Settings(), False, Choice.of(variant.name, {argument: value}), "forced")
        except native.core.Refusal:
            return False
        return True

    return [value for value in values if fits(value)]
