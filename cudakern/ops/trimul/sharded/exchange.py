"""The contraction, for ranks that each have some rows of every plane.

A channel's product needs its whole planes, and no other channel. So an all-to-all trades each
rank's rows of all planes for all rows of some planes, and another trades the product back. What a
rank sends then falls with the number of ranks, which it would not if b were gathered.
"""

import math
from collections.abc import Iterable, Iterator

import torch.distributed as dist
from torch import Tensor

from cudakern.ops.pairwise.sharded.collectives import chunk, total
from cudakern.ops.pairwise.sharded.placement import Sharding
from cudakern.ops.trimul.backward import Contraction
from cudakern.ops.trimul.call import Call
from cudakern.ops.trimul.stages import padded, planes_of

# The planes are sent in steps, which bounds the buffers. Smaller steps would be bound by latency.
_MOST_STEPS = 8
_FEWEST_STEP_BYTES = 1 << 22

WholePlanes = Iterable[Tensor]
"""This rank's whole planes, a tensor for each step."""


class Exchange(Contraction):
    def __init__(self, call: Call, sharding: Sharding) -> None:
        """`call` has this rank's part of x."""
        super().__init__(call)
        self.n, self.planes = call.x.shape[-2], planes_of(call)
        self.sharding, self.group = sharding, sharding.row_group
        self.rank, ranks = self.group.rank(), self.group.size()
        self.rows = [chunk(self.n, ranks, rank) for rank in range(ranks)]
        self.heights, self.pitch = [padded(len(each)) for each in self.rows], padded(self.n)

        count = math.prod(self.planes.shape[:2]) if self.n else 0
        share = count * self.pitch**2 * self.planes.dtype.itemsize // ranks
        steps = min(max(share // _FEWEST_STEP_BYTES, 1), _MOST_STEPS)
        self.step = max(math.ceil(count / (ranks * steps)), 1) * ranks
        self.starts = range(0, count, self.step)

    def forward_over(self, a: Tensor, b: Tensor) -> Tensor:
        """t, in the memory of `a`. Each step's whole planes are dropped before the next."""
        return self._to_own_rows(
            map(super().forward, self._to_whole_planes(a), self._to_whole_planes(b)), a
        )

    def operand(self, planes: Tensor) -> WholePlanes:
        """Each is used twice, and sent once."""
        return list(self._to_whole_planes(planes))

    def forward(self, a: WholePlanes, b: WholePlanes) -> Tensor:
        return self._to_own_rows(map(super().forward, a, b))

    def grad_a(self, grad_t: WholePlanes, b: WholePlanes) -> Tensor:
        return self._to_own_rows(map(super().grad_a, grad_t, b))

    def grad_b(self, grad_t: WholePlanes, a: WholePlanes) -> Tensor:
        return self._to_own_rows(map(super().grad_b, grad_t, a))

    def total(self, sums: Tensor) -> Tensor:
        return total(sums, self.sharding.groups)

    def _to_whole_planes(self, planes: Tensor) -> Iterator[Tensor]:
        return map(self._whole, self._steps(planes))

    def _to_own_rows(self, products: WholePlanes, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = self.planes.empty(self.call.x)
        products = iter(products)
        for own in self._steps(out):
            self._send_back(next(products), own)
        return out

    def _steps(self, planes: Tensor) -> list[Tensor]:
        return [planes.flatten(0, 1)[start : start + self.step] for start in self.starts]

    def _whole(self, own: Tensor) -> Tensor:
        buffer, blocks, own_sizes, block_sizes = self._buffer_for(own)
        dist.all_to_all_single(buffer, own.flatten(), block_sizes, own_sizes, self.group)
        whole = own.new_empty(len(blocks[0]), self.pitch, self.pitch)
        for rows, block in zip(self.rows, blocks, strict=True):
            whole[:, rows.start : rows.stop] = block[:, : len(rows)]
        whole[:, self.n :] = 0
        return whole

    def _send_back(self, whole: Tensor, own: Tensor) -> None:
        buffer, blocks, own_sizes, block_sizes = self._buffer_for(own)
        for rows, block in zip(self.rows, blocks, strict=True):
            block[:, : len(rows)] = whole[:, rows.start : rows.stop]
        dist.all_to_all_single(own.view(-1), buffer, own_sizes, block_sizes, self.group)
        own[:, len(self.rows[self.rank]) :] = 0  # the blocks' padding was not written

    def _buffer_for(self, own: Tensor) -> tuple[Tensor, list[Tensor], list[int], list[int]]:
        """A step's buffer, its block for each rank, and two lists of elements by rank.

        They are this rank's rows of each rank's planes, and each rank's rows of its planes.
        """
        ranks = len(self.rows)
        counts = [len(chunk(len(own), ranks, rank)) for rank in range(ranks)]
        own_sizes = [count * self.heights[self.rank] * self.pitch for count in counts]
        shapes = [(counts[self.rank], height, self.pitch) for height in self.heights]
        block_sizes = [math.prod(shape) for shape in shapes]
        buffer = own.new_empty(sum(block_sizes))
        pairs = zip(buffer.split_with_sizes(block_sizes), shapes, strict=True)
        return buffer, [block.view(shape) for block, shape in pairs], own_sizes, block_sizes
