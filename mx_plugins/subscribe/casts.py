"""Whether values survive the cast to a target's dtype. Floats may be rounded, but must not overflow."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch

from mx_plugins.errors import LayoutError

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


@torch.inference_mode()
def check_casts(casts: Sequence[Cast]) -> None:
    """Raise `LayoutError` if a finite float would turn infinite, or an integer would change."""
    for cast in _suspects(casts):
        for chunk in _chunks(cast.values):
            lost = _lost(chunk, cast.dtype)
            if lost.any():
                value = chunk.flatten()[int(lost.flatten().nonzero()[0])].item()
                raise LayoutError(
                    f"{cast.name} has the value {value} in the version, which a {cast.dtype} tensor cannot hold; "
                    f"make it {cast.values.dtype} here"
                )


def _is_fractional(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _suspects(casts: Sequence[Cast]) -> Iterator[Cast]:
    """Clears ordinary floats by their extremes, in one pass. On a GPU all of it is enqueued before any is awaited."""
    extremes: list[tuple[Cast, torch.Tensor]] = []
    for cast in casts:
        if cast.values.is_floating_point() and cast.values.itemsize > 1:
            parts = [cast.values] if cast.values.is_contiguous() else _chunks(cast.values)
            extremes.append((cast, torch.stack([end for part in parts for end in torch.aminmax(part)])))
        else:
            yield cast
    for cast, ends in extremes:
        largest = torch.finfo(cast.dtype).max
        if not all(math.fabs(end) <= largest for end in ends.tolist()):
            yield cast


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
