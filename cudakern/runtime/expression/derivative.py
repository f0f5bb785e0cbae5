"""An expression's derivative is another expression, so it has a kernel and a derivative too."""

import functools

from cudakern.runtime.expression.operations import OPERATIONS
from cudakern.runtime.expression.syntax import Call, Tree, parse, written

_OPERANDS = ("x", "y", "z")


@functools.lru_cache(maxsize=4096)
def slope(text: str, names: tuple[str, ...], by: str) -> str:
    return written(_slope(parse(text, names), by))


def _slope(tree: Tree, by: str) -> Tree:
    if not isinstance(tree, Call):
        return float(tree == by)
    operation, operands = tree
    inner = [_slope(each, by) for each in operands]
    if operation == "?":
        return 0.0 if inner[1] == inner[2] == 0 else Call("?", (operands[0], *inner[1:]))
    total: Tree = 0.0
    for rule, factor in zip(OPERATIONS[operation].slopes, inner, strict=True):
        outer = _filled(parse(rule, _OPERANDS), operands)
        # A term that is zero is left out, since its other factor may be infinite.
        if outer != 0 and factor != 0:
            term = outer if factor == 1 else factor if outer == 1 else Call("*", (outer, factor))
            total = term if total == 0 else Call("+", (total, term))
    return total


def _filled(rule: Tree, operands: tuple[Tree, ...]) -> Tree:
    if isinstance(rule, Call):
        return Call(rule.operation, tuple(_filled(each, operands) for each in rule.operands))
    return operands[_OPERANDS.index(rule)] if isinstance(rule, str) else rule
