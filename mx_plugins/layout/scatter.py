"""Pieces turned round: from where a tensor's elements come from, to where its inputs' elements go."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

import torch

from mx_plugins.layout.box import Box, Shape
from mx_plugins.layout.piece import Axis, Piece, narrow, reshape


class _Loop(NamedTuple):
    """One of a piece's loops, with its stride in elements at either end."""

    rounds: int
    input_stride: int
    view_stride: int


def within(pieces: Sequence[Piece], box: Box) -> Sequence[Piece]:
    """The pieces inside a box, counted from that box's first element."""
    for dim, (start, size) in enumerate(zip(*box, strict=True)):
        pieces = narrow(pieces, dim, start, start + size, to=0)
    return pieces


def scatter(piece: Piece, shape: Shape, view: torch.Tensor) -> Iterator[tuple[Shape, torch.Tensor]]:
    """The boxes of an input that a piece takes: the offset of each, and the part of `view` that it fills.

    Args:
        piece: A piece of `view`.
        shape: The shape of the input that the piece comes from.
        view: The tensor to fill, with any strides.
    """
    loops = []
    for axis, stride in zip(piece.axes, view.stride(), strict=True):
        view_stride = stride * axis.length
        for rounds, input_stride in axis.loops:
            view_stride //= rounds
            loops.append(_Loop(rounds, input_stride, view_stride))
    loops.sort(key=lambda loop: loop.input_stride, reverse=True)
    start = int(view.storage_offset()) + piece.box.position((0,) * view.ndim, view.stride())
    for turned in _turn(loops, piece.offset, start, shape):
        for parts in product(*map(_evenly_strided, turned.axes)):
            offsets = [offset for offset, _ in parts]
            axes = [axis for _, axis in parts]
            strides = [axis.loops[0][1] if axis.loops else 1 for axis in axes]
            part = view.as_strided([axis.length for axis in axes], strides, turned.offset + sum(offsets))
            yield tuple(axis.start for axis in axes), part


def _turn(loops: Sequence[_Loop], input_start: int, view_start: int, shape: Shape) -> list[Piece]:
    """The same walk as pieces of the input, whose offsets and strides count in the view's storage."""
    if folded := _fold([*loops, _Loop(1, 1, 0)], input_start, prod(shape)):
        axes, sizes = zip(*folded, strict=True)
        return reshape([Piece("", view_start, axes)], sizes, shape)
    outer, *inner = loops
    return [
        piece
        for index in range(outer.rounds)
        for piece in _turn(
            inner, input_start + index * outer.input_stride, view_start + index * outer.view_stride, shape
        )
    ]


def _fold(loops: Sequence[_Loop], start: int, numel: int) -> list[tuple[Axis, int]] | None:
    """The input folded so that each loop runs along a dimension of its own: each one's range and size, if it can be."""
    folded = []
    strides = [numel, *(loop.input_stride for loop in loops)]
    for loop, (outer, stride) in zip(loops, pairwise(strides), strict=True):
        if stride == 0 or outer % stride:
            return None
        first = start % outer // stride
        if first + loop.rounds > outer // stride:
            return None
        folded.append((Axis.of(first, (loop.rounds, loop.view_stride)), outer // stride))
    return folded


def _evenly_strided(axis: Axis) -> list[tuple[int, Axis]]:
    """An axis in parts of one loop at most, as a view's dimension is, each with its offset."""
    if len(axis.loops) <= 1:
        return [(0, axis)]
    width = axis.loops[-1][0]
    return [part for start in range(axis.start, axis.stop, width) for part in axis.clip(start, start + width)]
