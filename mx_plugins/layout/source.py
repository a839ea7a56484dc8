"""Sources: the boxes of Hugging Face tensors that this rank can fill, derived from a traced export."""

from collections.abc import Callable, Collection, Iterable, Iterator, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from mx_plugins.errors import ConfigError, LayoutError
from mx_plugins.layout.box import Box, Shape, row_major_strides
from mx_plugins.layout.piece import ZERO, Piece, Step, join, narrow, rows_of
from mx_plugins.layout.trace import Origin, Traced

DERIVED = "derived:"
"""Starts the key of a local tensor that is computed at each publish, such as a merged or dequantised weight."""
EXPORTED = "export:"
"""Starts the key of a whole tensor that only the engine's own export can make."""


class Copy(NamedTuple):
    """One strided copy, in elements, from the local tensor `key` into a flat destination."""

    key: str
    sizes: Shape
    from_strides: Shape
    from_offset: int
    to_strides: Shape
    to_offset: int
    steps: tuple[Step, ...]

    @property
    def flat(self) -> bool:
        return self.from_strides == self.to_strides == (1,)


class Source(NamedTuple):
    """A box of the tensor `name`, its dtype on the wire, and the pieces that fill it."""

    name: str
    box: Box
    dtype: torch.dtype
    pieces: tuple[Piece, ...]

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.dtype.itemsize

    def clip(self, box: Box) -> "Source":
        """The part of this source within a smaller box."""
        pieces = list(self.pieces)
        for dim, (start, size) in enumerate(zip(*box, strict=True)):
            if size != self.box.shape[dim]:
                pieces = narrow(pieces, dim, start, start + size, to=start)
        return self._replace(box=box, pieces=tuple(pieces))

    def tiles(self, shape: Shape, count: int) -> Iterator["Source"]:
        """This source, cut where the tensor's input dimension divides into `count` equal tiles.

        That is the dimension along which the local tensor is contiguous: the last, unless the export transposes.
        """
        walks = {
            dim
            for piece in self.pieces
            for dim, axis in enumerate(piece.axes)
            if axis.loops[-1:] and axis.loops[-1][1] == 1
        }
        dim = max(walks, default=len(shape) - 1)
        width, rest = divmod(shape[dim], count)
        if rest:
            raise ConfigError(f"rollout_tp={count} does not divide the {shape[dim]} input columns of {self.name}")
        start, stop = self.box.offset[dim], self.box.offset[dim] + self.box.shape[dim]
        for edge in range(start - start % width, stop, width):
            yield self.clip(self.box.with_range(dim, max(edge, start), min(edge + width, stop)))

    def copies(self, at: int = 0) -> Iterator[Copy]:
        """The copies that lay the box out in row-major order, from element `at` of the destination."""
        strides = row_major_strides(self.box.shape)
        for piece in self.pieces:
            loops: list[tuple[int, int, int]] = []
            for axis, stride in zip(piece.axes, strides, strict=True):
                to_stride = stride * axis.length
                for count, from_stride in axis.loops:
                    to_stride //= count
                    if loops and loops[-1][1:] == (count * from_stride, count * to_stride):
                        count *= loops.pop()[0]
                    loops.append((count, from_stride, to_stride))
            sizes, from_strides, to_strides = zip(*loops or [(1, 1, 1)], strict=True)
            to_offset = at + piece.box.position(self.box.offset, strides)
            steps = piece.steps[:-1] if piece.steps[-1:] == (self.dtype,) else piece.steps
            yield Copy(piece.key, sizes, from_strides, piece.offset, to_strides, to_offset, steps)


@dataclass
class Layout:
    """What this rank knows of an export, and can serve of it."""

    shapes: dict[str, Shape] = field(default_factory=dict)
    sources: list[Source] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    """Tied names, each with the name that owns its boxes."""
    origins: dict[str, Origin] = field(default_factory=dict)
    empties: dict[str, tuple[Shape, torch.dtype]] = field(default_factory=dict)
    """The tensors that have no elements, and so appear in no other field."""
    added_aliases: set[str] = field(default_factory=set)
    """The aliases that the export leaves out."""
    rank_local: set[str] = field(default_factory=set)
    """Names whose replicas may rightly differ, such as running statistics. The first rank's are published."""

    @property
    def untraced(self) -> dict[str, Origin]:
        return {name: origin for name, origin in self.origins.items() if origin.untraced}

    def tile(self, keys: Set[str], count: int) -> None:
        """Cut the matrices exported from these row-parallel inputs into column tiles, one for each reader rank."""
        names = {name for name, origin in self.origins.items() if count > 1 and origin.inputs & keys}
        self.sources = [
            tile
            for source in self.sources
            for tile in (source.tiles(self.shapes[source.name], count) if source.name in names else [source])
        ]

    def tie(self, name: str, key: str) -> None:
        """List `name` as an alias of the tensor exported from `key`, unless the export lists it itself.

        Exports leave a tied output head out, as checkpoints do, but ModelExpress's reader must find it.
        """
        owners = [owner for owner, origin in self.origins.items() if origin.inputs == {key}]
        if owners and name not in self.shapes:
            self.shapes[name] = self.shapes[owners[0]]
            self.aliases[name] = owners[0]
            self.added_aliases.add(name)

    def drop_added_aliases(self) -> None:
        """Undo `tie`, for readers that expect just the export's names."""
        for name in self.added_aliases:
            del self.shapes[name]
            del self.aliases[name]
        self.added_aliases.clear()


def lay_out(
    export: Iterable[tuple[str, torch.Tensor]], wire_dtype: Callable[[torch.dtype, Collection[str]], torch.dtype]
) -> Layout:
    """Turn the outputs of an export that ran on `Traced` inputs into sources.

    `wire_dtype` is given an output's dtype and the keys of its inputs.
    """
    layout, owners = Layout(), dict[object, str]()
    for name, tensor in export:
        if name in layout.shapes or name in layout.empties:
            raise LayoutError(f"the export gives {name} twice")
        origin = tensor.origin if isinstance(tensor, Traced) else Origin((), frozenset(), "a tensor made by the export")
        shape = tuple(tensor.shape)
        dtype = wire_dtype(tensor.dtype, origin.inputs) if tensor.is_floating_point() else tensor.dtype
        if not tensor.numel():
            layout.empties[name] = (shape, dtype)
            continue
        layout.shapes[name] = shape
        layout.origins[name] = origin
        pieces = [Piece.of(EXPORTED + name, Box.whole(shape))] if origin.untraced else join(origin.pieces)
        owner = owners.setdefault((shape, dtype, *pieces), name) if pieces else name
        if owner == name:
            for constant in (False, True):  # Apart, since every rank has the constants but not the rest.
                parts = [piece for piece in pieces if (piece.key == ZERO) == constant]
                layout.sources += _coalesce([Source(name, piece.box, dtype, (piece,)) for piece in parts])
        else:
            layout.aliases[name] = owner
    return layout


def _coalesce(sources: list[Source]) -> list[Source]:
    """Merge neighbouring boxes, since every box costs readers a manifest entry and a descriptor."""
    for dim in reversed(range(len(sources[0].box.shape) if len(sources) > 1 else 0)):
        sources = [
            row[0]._replace(
                box=row[0].box.with_range(
                    dim, row[0].box.offset[dim], row[-1].box.offset[dim] + row[-1].box.shape[dim]
                ),
                pieces=tuple(piece for source in row for piece in source.pieces),
            )
            for row in rows_of(sources, dim, lambda source: source.box)
        ]
    return sources
