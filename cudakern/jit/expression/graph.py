"""An expression as a list of nodes. Nothing that reads one recurses, so it may be of any depth."""

from typing import NamedTuple, TypeAlias


class Call(NamedTuple):
    operation: str
    operands: tuple[int, ...]
    """The indices of earlier nodes."""


Node: TypeAlias = Call | str | float
"""A string is an input's name. A number is never negative."""

Graph: TypeAlias = tuple[Node, ...]
"""The last node is the result, and reads all the others. No two are equal."""


class GraphBuilder:
    def __init__(self) -> None:
        self._numbers: dict[Node, int] = {}

    def add(self, node: Node) -> int:
        """The node's index. A repeated subexpression gets that of its first use."""
        return self._numbers.setdefault(node, len(self._numbers))

    def call(self, operation: str, *operands: int) -> int:
        return self.add(Call(operation, operands))

    def graph(self, result: int) -> Graph:
        """Without the nodes that `result` does not read."""
        nodes, read = list(self._numbers), {result}
        for index in range(result, -1, -1):
            if index in read and isinstance(node := nodes[index], Call):
                read.update(node.operands)
        indices = {old: new for new, old in enumerate(sorted(read))}
        return tuple(renumbered(nodes[old], indices) for old in indices)


def renumbered(node: Node, indices: dict[int, int]) -> Node:
    if not isinstance(node, Call):
        return node
    return Call(node.operation, tuple(indices[each] for each in node.operands))
