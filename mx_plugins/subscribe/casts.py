"""Whether values survive the cast to a target's dtype. Floats may be rounded, but must not overflow."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch

from mx_plugins.errors import LayoutError
from mx_plugins.transport.memory import ALIGNMENT

CHUNK_ELEMENTS = 1 << 20
"""Bounds the memory that a check takes."""


class Cast(NamedTuple):
    """Values of the tensor `name` that have arrived, and the dtype that they are about to be given."""

    name: str
    values: torch.Tensor
    dtype: torch.dtype


@cache
def can_lose(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether some value of one dtype does not fit the other."""
    if source == target or source == torch.bool:
        return False
    if _is_fractional(source):
        return torch.finfo(source).max > torch.finfo(target).max
    if target == torch.bool:
        return True
    if _is_fractional(target):
        return torch.iinfo(source).max > 2 / torch.finfo(target).eps
    return torch.iinfo(source).min < torch.iinfo(target).min or torch.iinfo(source).max > torch.iinfo(target).max


class CastCheck:
    """Checks the same memory again for each version.

    Ordinary floats are cleared by their extremes, in one pass over each stretch of neighbouring casts. Only what that
    leaves in doubt is looked at value by value.
    """

    def __init__(self, casts: Sequence[Cast]) -> None:
        risky = [cast for cast in casts if can_lose(cast.values.dtype, cast.dtype)]
        self.needed = bool(risky)
        self._others = [cast for cast in risky if not _has_extremes(cast.values.dtype)]
        floats = [cast for cast in risky if _has_extremes(cast.values.dtype)]
        self._stretches = [(_cover(group), group) for group in _neighbours(floats)]

    @torch.inference_mode()
    def run(self) -> None:
        """Raise `LayoutError` if a finite float would turn infinite, or an integer would change."""
        # On a GPU, every reduction is enqueued before any is awaited.
        extremes = [torch.aminmax(cover) for cover, _ in self._stretches]
        for ends, (_, group) in zip(extremes, self._stretches, strict=True):
            if _fit(ends, group[0].dtype):
                continue
            for cast in group:
                if not _fit(torch.aminmax(_cover([cast])), cast.dtype):
                    _check_each_value(cast)
        for cast in self._others:
            _check_each_value(cast)


def _is_fractional(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _has_extremes(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _fit(extremes: Sequence[torch.Tensor], dtype: torch.dtype) -> bool:
    return all(abs(end.item()) <= torch.finfo(dtype).max for end in extremes)


def _extent(values: torch.Tensor) -> range:
    """The elements of its storage from a view's first to its last."""
    start = int(values.storage_offset())
    last = sum((size - 1) * stride for size, stride in zip(values.shape, values.stride(), strict=True))
    return range(start, start + last + 1)


def _neighbours(casts: Sequence[Cast]) -> Iterator[list[Cast]]:
    """Groups of casts between the same dtypes, whose values follow each other in one storage."""
    by_kind = defaultdict(list)
    for cast in casts:
        by_kind[cast.values.untyped_storage(), cast.values.dtype, cast.dtype].append((_extent(cast.values), cast))
    for placed in by_kind.values():
        group: list[Cast] = []
        end = 0
        for extent, cast in sorted(placed, key=lambda each: each[0].start):
            if group and (extent.start - end) * cast.values.itemsize >= ALIGNMENT:
                yield group
                group = []
            group.append(cast)
            end = max(end, extent.stop)
        yield group


def _cover(group: Sequence[Cast]) -> torch.Tensor:
    """A flat view of these neighbours' values, and of whatever lies between them."""
    start = group[0].values.storage_offset()
    stop = max(_extent(cast.values).stop for cast in group)
    return group[0].values.as_strided((stop - start,), (1,), start)


def _check_each_value(cast: Cast) -> None:
    for chunk in _chunks(cast.values):
        lost = _lost(chunk, cast.dtype)
        if lost.any():
            value = chunk.flatten()[int(lost.flatten().nonzero()[0])].item()
            raise LayoutError(
                f"{cast.name} has the value {value} in the version, which a {cast.dtype} tensor cannot hold; "
                f"make it {cast.values.dtype} here"
            )


def _chunks(values: torch.Tensor) -> Iterator[torch.Tensor]:
    if values.numel() <= CHUNK_ELEMENTS:
        yield values
        return
    longest = max(range(values.ndim), key=values.size)
    for half in values.chunk(2, longest):
        yield from _chunks(half)


def _lost(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Marks the values that the cast would spoil."""
    cast = values.to(dtype)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    if _is_fractional(values.dtype):
        return values.to(wide).isfinite() & ~cast.to(wide).isfinite()
    # The way back alone would miss a change of sign, and float64 alone the last digits of a large integer.
    way_back = (cast.real if dtype.is_complex else cast).to(values.dtype)
    return (way_back != values) | (cast.to(wide) != values.to(wide))
