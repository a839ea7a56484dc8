"""The part of a parameter that lies in one rank's shard of a flat buffer, as FSDP1 keeps them."""

from math import prod
from typing import NamedTuple

import torch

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

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == prod(self.shape)

    def pieces(self, key: str) -> list[Piece]:
        """The pieces of the parameter that the local tensor `key` fills."""
        stored = tuple(self.shape[dim] for dim in self.order)
        positions = [self.order.index(dim) for dim in range(len(self.shape))]
        return [
            Piece(key, piece.offset - self.start, tuple(piece.axes[position] for position in positions))
            for piece in range_pieces(key, stored, self.start, self.stop)
        ]

    def views(self, local: torch.Tensor) -> list[tuple[Box, torch.Tensor]]:
        """Each box of the parameter that this rank holds, with the view of `local` that holds it."""
        views = []
        for piece in self.pieces(""):
            strides = [axis.loops[0][1] if axis.loops else 1 for axis in piece.axes]
            offset = int(local.storage_offset()) + piece.offset
            views.append((piece.box, local.as_strided(piece.box.shape, strides, offset)))
        return views
