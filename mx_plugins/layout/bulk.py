"""Geometry in bulk. A large job has hundreds of thousands of boxes, so they are rows of arrays, not objects."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from mx_plugins.errors import LayoutError
from mx_plugins.layout.box import Box, Shape

MAX_CORNERS = 1 << 25
"""Bounds the work of a coverage proof. A box has two if it is a run of rows, and four if it is a tile."""


@contextmanager
def paused_gc() -> Iterator[None]:
    """A large job's boxes start many full collections, which take most of the time and free nothing."""
    if enabled := gc.isenabled():  # Only a thread that will turn it on again turns it off.
        gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Tuples(NamedTuple):
    """Shapes, offsets or strides of any lengths, end to end."""

    lengths: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, tuples: Sequence[Sequence[int]]) -> Self:
        return cls(np.fromiter(map(len, tuples), np.int64), np.fromiter(chain.from_iterable(tuples), np.int64))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def rows(self, width: int, fill: int) -> np.ndarray:
        """A matrix of them, with leading dimensions added to the shorter ones."""
        matrix = np.full((len(self.lengths), width), fill)
        matrix[np.arange(width, 0, -1) <= self.lengths[:, None]] = self.values
        return matrix

    def at(self, index: int) -> Shape:
        return tuple(self.values[self.lengths[:index].sum() :][: self.lengths[index]].tolist())


def strides_of(shapes: np.ndarray) -> np.ndarray:
    """The row-major strides of each row."""
    strides = np.ones_like(shapes)
    for dim in range(shapes.shape[1] - 1, 0, -1):
        strides[:, dim - 1] = strides[:, dim] * shapes[:, dim]
    return strides


def dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", left, right)


def expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of an index `i` and a number below `counts[i]`."""
    index = np.repeat(np.arange(len(counts)), counts)
    return index, np.arange(len(index)) - (counts.cumsum() - counts)[index]


def run_starts(*keys: np.ndarray) -> np.ndarray:
    """Marks the places at which any of these equally long arrays differs from the place before."""
    starts = np.arange(len(keys[0])) == 0
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


class Boxes:
    """Boxes of the tensors in `shapes`, which `tensor` indexes, checked to lie inside them."""

    def __init__(self, shapes: Mapping[str, Shape], tensor: np.ndarray, offsets: Tuples, sizes: Tuples) -> None:
        wholes = Tuples.of(list(shapes.values()))
        self._shapes = shapes
        self.tensor = tensor
        self.width = int(wholes.lengths.max(initial=1))
        self.tensor_shapes = wholes.rows(self.width, 1)
        outside = (offsets.lengths != wholes.lengths[tensor]) | (sizes.lengths != offsets.lengths)
        if not outside.any():
            self.offset = offsets.rows(self.width, 0)
            self.shape = sizes.rows(self.width, 1)
            outside = (self.offset + self.shape > self.tensor_shapes[tensor]).any(1)
        if outside.any():
            box = int(outside.argmax())
            name = list(shapes)[tensor[box]]
            raise LayoutError(
                f"{name}: the box at {offsets.at(box)} of shape {sizes.at(box)} is not inside its shape {shapes[name]}"
            )
        numels = self.tensor_shapes.prod(1)
        self._bases = numels.cumsum() - numels
        self._strides = strides_of(self.tensor_shapes)

    def _firsts(self) -> np.ndarray:
        """Where each box starts, if all the tensors are flattened and laid end to end."""
        return self._bases[self.tensor] + dot(self.offset, self._strides[self.tensor])

    def keep_distinct(self) -> np.ndarray:
        """Sort by tensor and offset, and drop repeated and empty boxes. Returns the former index of those left."""
        firsts = self._firsts()
        order = np.argsort(firsts, kind="stable")
        order = order[self.shape.all(1)[order]]
        order = order[run_starts(firsts[order], *self.shape[order].T)]
        self.tensor = self.tensor[order]
        self.offset = self.offset[order]
        self.shape = self.shape[order]
        return order

    def prove_coverage(self) -> None:
        """Raise unless the boxes hold every element of every tensor exactly once.

        How often an element is held is the sum of the signed box corners at or before it. The cover is therefore
        exact if and only if the corners inside a tensor cancel, but for one at its origin.
        """
        inner = self.offset + self.shape < self.tensor_shapes[self.tensor]
        if (1 << inner.sum(1)).sum() > MAX_CORNERS:
            raise LayoutError(f"the boxes have more than {MAX_CORNERS:,} corners")
        box = np.arange(len(inner))
        corners = self._firsts()
        signs = np.ones_like(corners)
        steps = self.shape * self._strides[self.tensor]
        for dim in range(self.width):
            more = inner[box, dim]
            corners = np.append(corners, corners[more] + steps[box[more], dim])
            box = np.append(box, box[more])
            signs = np.append(signs, -signs[more])
        origins = self._bases[self.tensor_shapes.all(1)]
        places, place = np.unique(np.append(corners, origins), return_inverse=True)
        sums = np.bincount(place, np.append(signs, np.full(len(origins), -1)))
        if sums.any():
            first = np.flatnonzero(sums)[0]
            tensor = np.searchsorted(self._bases, places[first], "right") - 1
            name, shape = list(self._shapes.items())[tensor]
            element = tuple(map(int, np.unravel_index(places[first] - self._bases[tensor], shape)))
            fault = "no rank holds" if sums[first] < 0 else "overlapping shards hold"
            raise LayoutError(f"{name}: {fault} element {element} of its shape {shape}")


def prove_coverage(shapes: Mapping[str, Shape], boxes: Sequence[tuple[str, Box]]) -> None:
    numbers = {name: number for number, name in enumerate(shapes)}
    tensor = np.array([numbers[name] for name, _ in boxes], np.int64)
    offsets = Tuples.of([box.offset for _, box in boxes])
    sizes = Tuples.of([box.shape for _, box in boxes])
    Boxes(shapes, tensor, offsets, sizes).prove_coverage()
