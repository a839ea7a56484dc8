"""Rectangles of a tensor."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from operator import add, mul, sub
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A rectangle within a tensor. A scalar's has the offset and shape `()`."""

    offset: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return prod(self.shape)

    def intersect(self, other: "Box") -> "Box | None":
        if self == other:
            return self
        offset = tuple(map(max, self.offset, other.offset))
        shape = tuple(map(sub, map(min, map(add, *self), map(add, *other)), offset))
        return Box(offset, shape) if min(shape) > 0 else None

    def with_range(self, dim: int, start: int, stop: int) -> "Box":
        """This box, spanning `start` to `stop` along one dimension."""
        offset, shape = list(self.offset), list(self.shape)
        offset[dim], shape[dim] = start, stop - start
        return Box(tuple(offset), tuple(shape))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index that selects this box from a tensor that holds `outer`."""
        return tuple(slice(a - b, a - b + n) for a, b, n in zip(self.offset, outer.offset, self.shape, strict=True))

    def position(self, origin: Sequence[int], strides: Sequence[int]) -> int:
        """How many elements lie between `origin` and this box's first element."""
        return sum(map(mul, map(sub, self.offset, origin), strides))


@lru_cache(maxsize=4096)
def row_major_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))
