"""A chain: a convolution or a linear layer, and the calls after it that its epilogue can do."""

from typing import Any

import torch.nn.functional as F
from torch.fx import Node

from cudakern.acceleration.backend import nodes
from cudakern.acceleration.backend.nodes import value


class Chain:
    def __init__(self, head: Node, takes_norm: bool = False, takes_residual: bool = True) -> None:
        """The longest one: each link is optional, but their order is fixed."""
        self.nodes = [head]
        self.norm: dict[str, Any] | None = None
        self.residual: Node | None = None
        self.activation: str | None = None
        if takes_norm and (link := self._next()) and link.target is F.batch_norm:
            given = nodes.norm_arguments(link)
            vectors = [given[x] for x in ("running_mean", "running_var", "weight", "bias")]
            if given["input"] is self.tail and all(x is None or nodes.is_dense(x) for x in vectors):
                self.norm = given
                self.nodes.append(link)
        if takes_residual and (link := self._next()) and (other := self._other_term(link)):
            self.residual = other
            self.nodes.append(link)
        if (link := self._next()) and (activation := nodes.activation_of(link)):
            self.activation = activation
            self.nodes.append(link)

    @property
    def tail(self) -> Node:
        return self.nodes[-1]

    def _next(self) -> Node | None:
        """The only user of the tail, if the chain can run there. It passes over an idle dropout."""
        if len(self.tail.users) != 1:
            return None
        (user,) = self.tail.users
        if not (nodes.is_dense(user) and nodes.may_move(self.nodes, self.tail, user)):
            return None
        if nodes.is_idle_dropout(user):
            self.nodes.append(user)
            return self._next()
        return user if value(user).dtype == value(self.tail).dtype else None

    def _other_term(self, link: Node) -> Node | None:
        is_add = link.target in nodes.ADDS or (
            link.target in nodes.ADDS_IN_PLACE and link.args[0] is self.tail
        )
        if not is_add or link.kwargs or len(link.args) != 2:
            return None
        other: Any = link.args[link.args[0] is self.tail]
        if other is self.tail or not nodes.is_dense(other):
            return None
        from torch.fx.experimental import symbolic_shapes  # noqa: PLC0415  # slow to import

        ours, theirs = value(self.tail), value(other)
        is_alike = symbolic_shapes.statically_known_true(
            symbolic_shapes.sym_eq(ours.shape, theirs.shape)
        )
        # A sum has the layout of its first term.
        fits = is_alike and ours.dtype == theirs.dtype and ours.device == theirs.device
        return other if fits and (link.args[0] is self.tail or is_usual_layout(link)) else None


def is_usual_layout(node: Node) -> bool:
    found = value(node)
    return bool(found.is_contiguous() or (found.dim() > 3 and found.movedim(1, -1).is_contiguous()))
