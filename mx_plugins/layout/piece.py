"""Pieces: rectangles of a tensor, each filled from one local tensor by a strided walk.

Slicing, reshaping or joining a tensor maps its pieces to new pieces. Their number follows the number of shards, heads
and experts, not the number of elements.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise, product
from math import prod
from typing import NamedTuple, TypeVar

import torch

from mx_plugins.layout.box import Box, Shape, row_major_strides

Loop = tuple[int, int]
"""A count, and the stride in the local tensor between its rounds."""

Step = torch.dtype | float
"""Something done to each value: a cast to that dtype, or the addition of that constant."""

ZERO = "zero:"
"""The key of a local tensor that holds one zero, from which constants are made."""

T = TypeVar("T")


class Axis(NamedTuple):
    """A piece's range along one dimension. Nested loops, outermost first, give each position's local offset."""

    start: int
    length: int
    loops: tuple[Loop, ...]

    @classmethod
    def of(cls, start: int, *loops: Loop) -> "Axis":
        fused: list[Loop] = []
        for count, stride in loops:
            if fused and count != 1 and fused[-1][1] == count * stride:
                fused[-1] = (fused[-1][0] * count, stride)
            elif count != 1:
                fused.append((count, stride))
        return cls(start, prod(count for count, _ in fused), tuple(fused))

    @property
    def stop(self) -> int:
        return self.start + self.length

    def clip(self, start: int, stop: int) -> Iterator[tuple[int, "Axis"]]:
        """The parts within a range, each with the local offset of its first position."""
        start, stop = max(start, self.start), min(stop, self.stop)
        if stop - start == self.length:
            yield 0, self
        elif start < stop:
            (count, stride), *inner = self.loops
            width = self.length // count
            for a, b in _cut_at_rows(start - self.start, stop - self.start, width):
                row = a // width
                if (b - a) % width == 0:
                    yield row * stride, Axis.of(self.start + a, ((b - a) // width, stride), *inner)
                else:
                    for offset, part in Axis.of(self.start + row * width, *inner).clip(self.start + a, self.start + b):
                        yield row * stride + offset, part

    def split(self, width: int) -> Iterator[tuple[int, "Axis", "Axis"]]:
        """This range once its dimension is folded into rows of `width`: local offset, rows and columns."""
        row, column = divmod(self.start, width)
        if column + self.length <= width:
            yield 0, Axis.of(row), self._replace(start=column)
            return
        ranges = _cut_at_rows(self.start, self.stop, width)
        if len(ranges) == 1:
            outer, inner, left = list(self.loops), list[Loop](), width
            while left > 1 and left % outer[-1][0] == 0:
                left //= outer[-1][0]
                inner.insert(0, outer.pop())
            count, stride = outer.pop()
            if count % left == 0:
                yield 0, Axis.of(row, *outer, (count // left, stride * left)), Axis.of(0, (left, stride), *inner)
                return
            ranges = list(pairwise(range(self.start, self.stop + 1, width)))
        for start, stop in ranges:
            for offset, part in self.clip(start, stop):
                for more, rows, columns in part.split(width):
                    yield offset + more, rows, columns

    def merge(self, columns: "Axis", width: int) -> Iterator[tuple[int, "Axis"]]:
        """These rows and `columns`, once rows of `width` are laid end to end."""
        if columns.length == width:
            yield 0, Axis.of(self.start * width, *self.loops, *columns.loops)
            return
        for row in range(self.start, self.stop):
            for offset, _ in self.clip(row, row + 1):
                yield offset, columns._replace(start=row * width + columns.start)


def _cut_at_rows(start: int, stop: int, width: int) -> list[tuple[int, int]]:
    """A range as a partial first row, whole rows and a partial last row, where it has them."""
    return list(pairwise(sorted({start, min(start + -start % width, stop), max(stop - stop % width, start), stop})))


class Piece(NamedTuple):
    """A rectangle, whose first element is element `offset` of the local tensor `key` in row-major order."""

    key: str
    offset: int
    axes: tuple[Axis, ...]
    steps: tuple[Step, ...] = ()

    @classmethod
    def of(cls, key: str, box: Box, offset: int = 0, strides: Shape | None = None) -> "Piece":
        strides = row_major_strides(box.shape) if strides is None else strides
        return cls(key, offset, tuple(Axis.of(a, (n, stride)) for a, n, stride in zip(*box, strides, strict=True)))

    @property
    def box(self) -> Box:
        return Box(tuple(axis.start for axis in self.axes), tuple(axis.length for axis in self.axes))

    def with_axis(self, dim: int, axis: Axis, offset: int = 0) -> "Piece":
        return Piece(self.key, self.offset + offset, (*self.axes[:dim], axis, *self.axes[dim + 1 :]), self.steps)


def narrow(pieces: Iterable[Piece], dim: int, start: int, stop: int, to: int) -> list[Piece]:
    """The pieces within a range of one dimension, moved so that the range begins at `to`."""
    return [
        piece.with_axis(dim, part._replace(start=part.start - start + to), offset)
        for piece in pieces
        for offset, part in piece.axes[dim].clip(start, stop)
    ]


def take(pieces: Sequence[Piece], dim: int, indices: Sequence[int]) -> list[Piece]:
    """The pieces of a tensor indexed along one dimension."""
    breaks = [i for i in range(len(indices)) if i == 0 or indices[i] != indices[i - 1] + 1]
    runs = pairwise([*breaks, len(indices)])
    return join([part for a, b in runs for part in narrow(pieces, dim, indices[a], indices[a] + b - a, to=a)])


def reshape(pieces: Iterable[Piece], old: Shape, new: Shape) -> list[Piece]:
    """The pieces of a tensor of shape `old`, once viewed as `new`."""
    result = []
    for piece in pieces:
        axes = [(axis, size) for axis, size in zip(piece.axes, old, strict=True) if size > 1]
        sizes, groups = list(new), []
        while sizes:  # Each round takes the fewest old and new dimensions that hold the same number of elements.
            taken, given = list[tuple[Axis, int]](), [sizes.pop(0)]
            while (have := prod(size for _, size in taken)) != prod(given):
                if have < prod(given):
                    taken.append(axes.pop(0))
                else:
                    given.append(sizes.pop(0))
            groups.append(_regroup(taken, given))
        for parts in product(*groups):
            offset = piece.offset + sum(offset for offset, _ in parts)
            result.append(Piece(piece.key, offset, tuple(axis for _, part in parts for axis in part), piece.steps))
    return result


def _regroup(old: list[tuple[Axis, int]], new: list[int]) -> list[tuple[int, tuple[Axis, ...]]]:
    flat = [(0, old[0][0] if old else Axis.of(0))]
    for columns, width in old[1:]:
        flat = [(offset + more, axis) for offset, rows in flat for more, axis in rows.merge(columns, width)]
    parts: list[tuple[int, tuple[Axis, ...]]] = [(offset, (axis,)) for offset, axis in flat]
    for width in reversed(new[1:]):
        parts = [
            (offset + more, (rows, columns, *axes[1:]))
            for offset, axes in parts
            for more, rows, columns in axes[0].split(width)
        ]
    return parts


def join(pieces: Sequence[Piece]) -> list[Piece]:
    """The same elements in fewer pieces: evenly spaced neighbours become one more loop."""
    result, before = list(pieces), 0
    while 1 < len(result) != before:
        before = len(result)
        for dim in reversed(range(len(result[0].axes))):
            result = [piece for row in rows_of(result, dim, lambda piece: piece.box) for piece in _join_row(row, dim)]
    return result


def _join_row(row: list[Piece], dim: int) -> Iterator[Piece]:
    def walk(piece: Piece) -> object:
        return piece.key, piece.steps, [axis.loops for axis in piece.axes]

    at = 0
    while at < len(row):
        first, end = row[at], at + 1
        stride = row[end].offset - first.offset if end < len(row) else 0
        while (
            end < len(row)
            and walk(row[end]) == walk(first)
            and row[end].offset - row[end - 1].offset == stride >= 0  # torch has no negative strides
        ):
            end += 1
        yield first.with_axis(dim, Axis.of(first.axes[dim].start, (end - at, stride), *first.axes[dim].loops))
        at = end


def rows_of(items: Iterable[T], dim: int, box_of: Callable[[T], Box]) -> Iterator[list[T]]:
    """Group disjoint rectangles into unbroken rows along one dimension, so that each row is a rectangle too."""
    lines: dict[Box, list[tuple[int, int, T]]] = defaultdict(list)
    for item in items:
        box = box_of(item)
        lines[box.with_range(dim, 0, 0)].append((box.offset[dim], box.offset[dim] + box.shape[dim], item))
    for line in lines.values():
        row: list[T] = []
        end = None
        for start, stop, item in sorted(line, key=lambda entry: entry[0]):
            if row and start != end:
                yield row
                row = []
            row.append(item)
            end = stop
        yield row
