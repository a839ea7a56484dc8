"""Frames: the parts of a box that are encoded, fetched and proved one by one. Both ends cut a box by its size alone."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from mx_plugins.layout.bulk import expand

FRAME_BYTES = 512 << 10
"""The most that a frame covers."""


class FrameRanges(NamedTuple):
    """Spans of boxes, split so that each row lies within one frame."""

    span: np.ndarray
    """The span that the row is a part of."""
    part: np.ndarray
    """Which of its box's frames it lies in."""
    start: np.ndarray
    stop: np.ndarray
    """In bytes from the start of the frame, as `start` is."""
    skipped: np.ndarray
    """How many of the span's bytes come before the row."""
    frame_bytes: np.ndarray


def word_type(itemsize: int) -> torch.dtype:
    """What values are compared as. Integers that wrap make every bit pattern of every dtype exact."""
    return torch.int8 if itemsize == 1 else torch.int16


def frame_sizes(box_bytes: np.ndarray) -> np.ndarray:
    """The size of each box's frames, but for its last. Boxes are halved, as tensor parallelism splits them."""
    halvings = np.ceil(np.log2(np.maximum(box_bytes, FRAME_BYTES) / FRAME_BYTES)).astype(np.int64)
    sizes = np.maximum(-(-box_bytes >> halvings), 1)
    return sizes + sizes % 2


def split_spans(box_bytes: np.ndarray, start: np.ndarray, nbytes: np.ndarray) -> FrameRanges:
    """Split spans at the edges of frames. Each is `nbytes` from byte `start` of a box of `box_bytes`."""
    sizes = frame_sizes(box_bytes)
    stop = start + nbytes
    first_part = start // sizes
    span, nth = expand((stop - 1) // sizes - first_part + 1)
    part = first_part[span] + nth
    frame_start = part * sizes[span]
    frame_bytes = np.minimum(sizes[span], box_bytes[span] - frame_start)
    row_start = np.maximum(start[span] - frame_start, 0)
    row_stop = np.minimum(stop[span] - frame_start, frame_bytes)
    return FrameRanges(span, part, row_start, row_stop, frame_start + row_start - start[span], frame_bytes)


def digest(parts: Iterable[np.ndarray]) -> bytes:
    """The 128-bit XXH3 of some contiguous arrays, laid end to end."""
    state = xxhash.xxh3_128()
    for part in parts:
        state.update(part.data)
    return state.digest()
