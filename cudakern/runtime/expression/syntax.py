"""Between an expression's text, which is C's, and its tree."""

from __future__ import annotations

import functools
import math
import re
from typing import NamedTuple, TypeAlias

from cudakern.runtime.expression.operations import CONSTANTS, FUNCTIONS


class Call(NamedTuple):
    operation: str
    operands: tuple[Tree, ...]


Tree: TypeAlias = Call | str | float
"""A string is an input's name. A number is never negative."""

_LEVELS = ("||", "&&", "== !=", "< <= > >=", "+ -", "* /")
_PRECEDENCE = {symbol: level for level, each in enumerate(_LEVELS, 1) for symbol in each.split()}
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?[fF]?"
_TOKEN = rf"{_NUMBER}|\w+|[<>=!]=|&&|\|\||\*\*|\S"
_HINTS = {
    "**": "write pow(x, y)",
    "^": "write pow(x, y)",
    "%": "write fmod(x, y)",
    "if": "write condition ? x : y",
    "and": "write &&",
    "or": "write ||",
}


@functools.lru_cache(maxsize=4096)
def parse(text: str, names: tuple[str, ...]) -> Tree:
    parser = _Parser(text, names)
    try:
        tree = parser.conditional()
    except RecursionError:
        raise parser.error("the expression is nested too deeply", "split it in two") from None
    parser.expect("", "an operator, or the end")
    return tree


def written(tree: Tree, above: int = -1) -> str:
    """Text that parses to the tree, in brackets unless it binds tighter than the level `above`."""
    if isinstance(tree, str):
        return tree
    if not isinstance(tree, Call):
        return repr(tree) if math.isfinite(tree) else "INFINITY" if tree > 0 else "NAN"
    operation, operands = tree
    if operation in FUNCTIONS:
        return f"{operation}({', '.join(map(written, operands))})"
    if len(operands) == 1:
        return operation[-1] + written(operands[0], len(_LEVELS))
    if level := _PRECEDENCE.get(operation, 0):
        text = f"{written(operands[0], level - 1)} {operation} {written(operands[1], level)}"
    else:
        text = "{} ? {} : {}".format(*(written(each, 0) for each in operands))
    return text if level > above else f"({text})"


class _Parser:
    def __init__(self, text: str, names: tuple[str, ...]) -> None:
        self._text, self._names = text, names
        self._tokens = [(each[0], each.start()) for each in re.finditer(_TOKEN, text, re.ASCII)]
        self._tokens.append(("", len(text.rstrip())))
        self._at = 0

    def conditional(self) -> Tree:
        condition = self._binary(0)
        if not self._take("?"):
            return condition
        if_true = self.conditional()
        self.expect(":", "':'")
        return Call("?", (condition, if_true, self.conditional()))

    def expect(self, token: str, wanted: str) -> None:
        if not self._take(token):
            raise self.error(f"expected {wanted}", _HINTS.get(self._next, ""))

    def error(self, fault: str, hint: str = "") -> ValueError:
        """Shows the line, with a mark under the next token."""
        start = self._tokens[self._at][1]
        column = start - self._text.rfind("\n", 0, start) - 1
        line = self._text[start - column :].partition("\n")[0].replace("\t", " ")
        advice = f"\nHint: {hint}." if hint else ""
        return ValueError(f"pointwise: {fault}\n  {line}\n  {' ' * column}^{advice}")

    @property
    def _next(self) -> str:
        return self._tokens[self._at][0]

    def _take(self, token: str) -> bool:
        is_next = self._next == token
        self._at += is_next
        return is_next

    def _binary(self, above: int) -> Tree:
        tree = self._unary()
        while (level := _PRECEDENCE.get(symbol := self._next, 0)) > above:
            self._at += 1
            tree = Call(symbol, (tree, self._binary(level)))
        return tree

    def _unary(self) -> Tree:
        token = self._next
        if self._take("+"):
            return self._unary()
        if self._take("-") or self._take("!"):
            return Call(f"unary {token}", (self._unary(),))
        if self._take("("):
            tree = self.conditional()
            self.expect(")", "')'")
            return tree
        if re.fullmatch(_NUMBER, token, re.ASCII):
            self._at += 1
            return float(token.rstrip("fF"))
        if not token.isidentifier():
            raise self.error("expected a number, a name or '('", _HINTS.get(token, ""))
        if self._tokens[self._at + 1][0] == "(":
            return self._call()
        if token not in self._names and token not in CONSTANTS:
            raise self.error(f"{token} is not an input", f"the names are {', '.join(self._names)}")
        self._at += 1
        return token if token in self._names else CONSTANTS[token]

    def _call(self) -> Tree:
        start = self._at
        name = self._next if self._next in FUNCTIONS else self._next.removesuffix("f")
        if name not in FUNCTIONS:
            known = ", ".join(sorted(FUNCTIONS))
            raise self.error(f"{self._next} is not a function", f"the functions are {known}")
        self._at += 2
        operands = [self.conditional()]
        while self._take(","):
            operands.append(self.conditional())
        self.expect(")", "',' or ')'")
        if len(operands) != (count := len(FUNCTIONS[name].slopes)):
            self._at = start
            raise self.error(f"{name} is given {len(operands)} operands, and takes {count}")
        return Call(name, tuple(operands))
