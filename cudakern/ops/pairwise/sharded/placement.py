"""Which placements an op takes, and the part of each tensor that a rank works on."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Shard

from cudakern.dispatch.layout import Result
from cudakern.ops.pairwise.sharded.collectives import chunk, shared


class _Split(NamedTuple):
    """A dimension of the mesh that shards x."""

    mesh_dim: int
    dim: int
    """Of x, counted from the end."""
    own: range
    group: dist.ProcessGroup


class Sharding:
    """How x lies on its mesh. Making one checks the placements of all the call's tensors."""

    def __init__(
        self, op: str, args: Any, masks: Collection[str] = ("mask",), rows: int = -3
    ) -> None:
        """x is the first of `args`, with its `rows` so far from the end. The `masks` may be sharded
        as it is, and the other tensors are parameters."""
        x, self._name = cast(DTensor, args[0]), args._fields[0]
        self._op, self._masks, self._missing = op, masks, int(rows == -3)
        self.mesh, self.placements, self.shape = x.device_mesh, x.placements, x.shape
        dims = {i: _dim(each, x) for i, each in enumerate(x.placements) if not each.is_replicate()}
        sharded = [each for each in dims.values() if each is not None and each <= rows]
        if rows not in sharded or len(set(sharded)) != len(dims):
            raise ValueError(
                f"{op}: {self._name} has placements {x.placements}; one dimension of the mesh "
                f"must shard its rows, as Shard({x.dim() + rows}), and each other must replicate "
                "it or shard a batch dimension of its own. "
                f"Call {self._name}.redistribute first"
            )
        self._splits = [self._split(*pair) for pair in zip(dims, sharded, strict=True)]
        self.groups = [split.group for split in self._splits]
        self.row_group = self.groups[sharded.index(rows)]

        self._check_part(self._name, x)
        for name, tensor in self._others(args):
            if isinstance(tensor, DTensor):
                self._check_mask_or_weight(name, tensor)

    def local(self, args: Any) -> Any:
        """The call on this rank's pairs, with plain tensors."""
        own = {
            name: self._own_pairs(x, local(x)) if name in self._masks else local(x)
            for name, x in self._others(args)
        }
        return args._make((local(args[0]), *args._replace(**own)[1:]))

    def differentiable(self, args: Any) -> Any:
        """The same, where a tensor's gradient is summed over the ranks that all hold it."""
        own = self.local(args)._asdict()
        names = [name for name, _ in self._others(args) if name not in self._masks]
        own |= zip(names, shared([own[name] for name in names], self.groups), strict=True)
        for name, x in self._others(args):
            if name in self._masks:
                groups = [split.group for split in self._splits_not_of(x)]
                own[name] = self._own_pairs(x, *shared([local(x)], groups))
        return args._make(own.values())

    def own_part(self, whole: Tensor | None) -> Tensor | None:
        """Of a plain tensor that has x's dimensions, and may broadcast."""
        if whole is None:
            return None
        for split in self._splits:
            if whole.shape[split.dim] == self.shape[split.dim]:
                whole = whole.narrow(split.dim, split.own.start, len(split.own))
        return whole

    @staticmethod
    def _others(args: Any) -> list[tuple[str, Tensor]]:
        return [(name, x) for name, x in [*args._asdict().items()][1:] if isinstance(x, Tensor)]

    def mask_gradient(self, mask: Tensor, own: Tensor) -> Tensor:
        """The gradient of this rank's part of the mask, from the gradient at its own pairs."""
        splits = list(self._splits_not_of(mask))
        if not splits:
            return own
        total = own.new_zeros(local(mask).shape)
        self._own_pairs(mask, total).copy_(own)
        for split in splits:
            dist.all_reduce(total, group=split.group)
        return total

    def _split(self, mesh_dim: int, dim: int) -> _Split:
        mesh = self.mesh
        if (place := mesh.get_coordinate()) is None:
            raise ValueError(
                f"{self._op}: {self._name} is on {mesh}; it must include rank {dist.get_rank()}"
            )
        line: list[Any] = [*place[:mesh_dim], slice(None), *place[mesh_dim + 1 :]]
        group = mesh.get_group(mesh_dim)
        if mesh.mesh[tuple(line)].tolist() != dist.get_process_group_ranks(group):
            raise ValueError(
                f"{self._op}: {self._name} is on {mesh}; its ranks must ascend along each dimension"
            )
        return _Split(mesh_dim, dim, chunk(self.shape[dim], group.size(), place[mesh_dim]), group)

    def _splits_not_of(self, mask: Tensor) -> Iterator[_Split]:
        for split in self._splits:
            if not isinstance(mask, DTensor) or mask.placements[split.mesh_dim].is_replicate():
                yield split

    def _spans(self, mask: Tensor, split: _Split) -> bool:
        """False where the mask broadcasts. A pair tensor's mask has no channels."""
        return (
            -mask.dim() <= split.dim + self._missing
            and mask.shape[split.dim + self._missing] == self.shape[split.dim]
        )

    def _own_pairs(self, mask: Tensor, held: Tensor) -> Tensor:
        for split in self._splits_not_of(mask):
            if self._spans(mask, split) and self.shape[split.dim] > 1:
                held = held.narrow(split.dim + self._missing, split.own.start, len(split.own))
        return held

    def _check_mask_or_weight(self, name: str, tensor: DTensor) -> None:
        if tensor.device_mesh != self.mesh:
            raise ValueError(
                f"{self._op}: {name} is on {tensor.device_mesh} and {self._name} on {self.mesh}; "
                f"it must be on the mesh of {self._name}, or a plain tensor"
            )
        splits = [
            split for split in self._splits if name in self._masks and self._spans(tensor, split)
        ]
        allowed = {(split.mesh_dim, split.dim + self._missing) for split in splits}
        for mesh_dim, placement in enumerate(tensor.placements):
            if not placement.is_replicate() and (mesh_dim, _dim(placement, tensor)) not in allowed:
                also = (
                    f", or sharded as {self._name} is where it does not broadcast"
                    if name in self._masks
                    else ""
                )
                raise ValueError(
                    f"{self._op}: {name} has placements {tensor.placements} and {self._name} has "
                    f"{self.placements}; it must be a plain tensor, or replicated{also}"
                )
        self._check_part(name, tensor)

    def _check_part(self, name: str, tensor: DTensor) -> None:
        """`DTensor.from_local` does not check the shape of a rank's part."""
        shape, found = list(tensor.shape), list(local(tensor).shape)
        for split in self._splits:
            if (dim := _dim(tensor.placements[split.mesh_dim], tensor)) is not None:
                shape[dim] = len(split.own)
        if found != shape:
            raise ValueError(
                f"{self._op}: this rank's part of {name} has shape {tuple(found)}; it must be "
                f"{tuple(shape)}, as torch.chunk divides {tuple(tensor.shape)}"
            )


def check_eager(op: str, args: Any) -> None:
    name = args._fields[0]
    if torch.compiler.is_compiling():
        raise NotImplementedError(
            f"{op}: {name} is a DTensor; to be exported it must be a plain tensor"
        )
    if getattr(args, "frugal", False):
        raise ValueError(f"{op}: inplace is True; it must be False when {name} is a DTensor")


def placed_like(
    tensor: Tensor,
    own: Tensor,
    shape: tuple[int, ...] | None = None,
    placements: Sequence[Placement] | None = None,
) -> Tensor:
    """If `tensor` is a DTensor, one like it, of which this rank holds `own`."""
    if not isinstance(tensor, DTensor):
        return own
    whole = Result(shape or tuple(tensor.shape), own.dtype)
    return DTensor.from_local(
        *(own.contiguous(), tensor.device_mesh, placements or tensor.placements),
        shape=torch.Size(whole.shape),
        stride=whole.strides,
    )


def _dim(placement: Placement, tensor: Tensor) -> int | None:
    """The dimension that it shards, from the end. Subclasses of `Shard` divide in other ways."""
    return placement.dim % tensor.dim() - tensor.dim() if type(placement) is Shard else None


def local(tensor: Any) -> Any:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
