"""The part of a parameter that lies in one rank's shard of a flat buffer, as FSDP1 keeps them."""

from math import prod
from typing import NamedTuple

import torch
import torch.distributed as dist

from mx_plugins.layout.box import Box, Shape
from mx_plugins.layout.piece import Piece
from mx_plugins.layout.shards import range_pieces


class FlatRange(NamedTuple):
    """A one-dimensional local tensor holds elements `start` to `stop` of a parameter, counted in memory order."""

    shape: Shape
    order: tuple[int, ...]
    """The parameter's dimensions, from the one with the largest stride to the one with the smallest."""
    start: int
    stop: int
    group: dist.ProcessGroup | None = None
    """The ranks that hold the parameter between them, or None if this one has all of it."""
    device: torch.device | None = None
    """Where that group communicates."""

    def gather(self, local: torch.Tensor) -> torch.Tensor:
        """Collective over `group`: the whole parameter."""
        memory = local
        if self.group is not None:
            memory = torch.zeros(prod(self.shape), dtype=local.dtype, device=self.device)
            memory[self.start : self.stop] = local
            dist.all_reduce(memory.view(torch.uint8), group=self.group)  # Every other rank adds zero to each byte.
        return memory.view(self._stored_shape).permute(self._positions)

    @property
    def _stored_shape(self) -> Shape:
        return tuple(self.shape[dim] for dim in self.order)

    @property
    def _positions(self) -> list[int]:
        return [self.order.index(dim) for dim in range(len(self.shape))]

    def pieces(self, key: str) -> list[Piece]:
        """The pieces of the parameter that the local tensor `key` fills."""
        return [
            Piece(key, piece.offset - self.start, tuple(piece.axes[position] for position in self._positions))
            for piece in range_pieces(key, self._stored_shape, self.start, self.stop)
        ]

    def views(self, local: torch.Tensor) -> list[tuple[Box, torch.Tensor]]:
        """Each box of the parameter that this rank holds, with the view of `local` that holds it."""
        views = []
        for piece in self.pieces(""):
            strides = [axis.loops[0][1] if axis.loops else 1 for axis in piece.axes]
            offset = int(local.storage_offset()) + piece.offset
            views.append((piece.box, local.as_strided(piece.box.shape, strides, offset)))
        return views
