"""Rectangles of a tensor, and the proof that some of them cover it."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import prod
from operator import add, mul, sub
from typing import NamedTuple

from mx_plugins.errors import LayoutError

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


def _are_stacked_rows(shape: Shape, boxes: Sequence[Box]) -> bool:
    """The common cover, checked quickly."""
    end, zeros, rest = 0, (0,) * (len(shape) - 1), shape[1:]
    for offset, size in sorted(boxes):
        if offset != (end, *zeros) or size[1:] != rest or not size or size[0] < 1:
            return False
        end += size[0]
    return end == shape[0]


def prove_coverage(name: str, shape: Shape, boxes: Sequence[Box]) -> None:
    """Raise unless the boxes hold every element of the tensor exactly once.

    How often an element is held is the sum of the signed box corners at or before it. The cover is therefore exact
    if and only if all corners cancel against the tensor's own, which takes time linear in the number of boxes.
    """
    whole = Box.whole(shape)
    if len(boxes) == 1 and boxes[0] == whole:
        return
    if shape and _are_stacked_rows(shape, boxes):
        return
    for box in boxes:
        if not len(box.offset) == len(box.shape) == len(shape) or not all(
            0 <= start < start + size <= extent for start, size, extent in zip(*box, shape, strict=True)
        ):
            raise LayoutError(f"{name}: the box at {box.offset} of shape {box.shape} is not inside its shape {shape}")
    cut = [dim for dim, extent in enumerate(shape) if any(box.shape[dim] != extent for box in boxes)]
    signs = [prod(choice) for choice in product((1, -1), repeat=len(cut))]
    corners: Counter[Shape] = Counter()
    for weight, box in [(-1, whole), *((1, box) for box in boxes)]:
        ends = [(box.offset[dim], box.offset[dim] + box.shape[dim]) for dim in cut]
        for corner, sign in zip(product(*ends), signs, strict=True):
            corners[corner] += weight * sign
    if first := min((item for item in corners.items() if item[1]), default=None):
        where = dict(zip(cut, first[0], strict=True))
        element = tuple(where.get(dim, 0) for dim in range(len(shape)))
        fault = "no rank holds" if first[1] < 0 else "overlapping shards hold"
        raise LayoutError(f"{name}: {fault} element {element} of its shape {shape}")
