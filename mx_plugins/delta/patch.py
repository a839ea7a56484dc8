"""Applying a frame's changes to the parts of it that a reader holds, and proving the result."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from mx_plugins.delta.codec import Changes, Codec, DeltaError
from mx_plugins.delta.frames import digest


class Holding(NamedTuple):
    """Contiguous memory that holds some ranges of a frame, one after another."""

    words: torch.Tensor
    starts: np.ndarray
    stops: np.ndarray
    """In words from the start of the frame, as `starts` are. The ranges ascend, and do not overlap."""


def patch(codec: Codec, holdings: Sequence[Holding], words: int, chain: Sequence[bytes], expected: bytes) -> int:
    """Apply a chain of deltas to what is held of one frame. Returns how many changes fell in that.

    Args:
        codec: This thread's.
        holdings: The memory to patch.
        words: The length of the whole frame.
        chain: The frame's bytes in each delta.
        expected: The trainer's digest of the holdings' ranges, in their order.

    Raises:
        DeltaError: The result is not the trainer's bytes. The holdings are then worthless.
    """
    deltas = [codec.unpack(frame, words) for frame in chain if frame]
    on_host = [holding.words.cpu() for holding in holdings]
    arrays = [each.numpy() for each in on_host]
    count = 0
    for holding, array in zip(holdings, arrays, strict=True):
        for changes in deltas:
            positions, differences = changes if len(array) == words else _within(changes, holding)
            np.add.at(array, positions, differences.astype(array.dtype, copy=False))
            count += len(positions)
    if digest(arrays) != expected:
        raise DeltaError("the patched bytes do not have the trainer's hash")
    for holding, patched in zip(holdings, on_host, strict=True):
        if deltas and not holding.words.is_cpu:
            holding.words.copy_(patched)
    return count


def _within(changes: Changes, holding: Holding) -> Changes:
    """The changes that fall in a holding, at their positions in its memory."""
    _, starts, stops = holding
    last_range = len(stops) - 1
    ranges = np.minimum(np.searchsorted(stops, changes.positions, "right"), last_range)
    kept = np.flatnonzero((changes.positions >= starts[ranges]) & (changes.positions < stops[ranges]))
    shifts = (stops - starts).cumsum() - stops
    return Changes(changes.positions[kept] + shifts[ranges[kept]], changes.differences[kept])
