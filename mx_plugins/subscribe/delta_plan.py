"""Which frames cover the bytes that a plan reads, and where in the reader's memory those lie."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from mx_plugins.delta.frames import split_spans, word_type
from mx_plugins.delta.patch import Holding
from mx_plugins.layout.bulk import run_starts
from mx_plugins.subscribe.catalog import SlotTable
from mx_plugins.subscribe.landing import SpanGroup
from mx_plugins.transport.memory import at_address


class HeldFrame(NamedTuple):
    """A frame, and what the reader holds of it."""

    box: int
    """An index in the slot's manifest."""
    part: int
    words: int
    holdings: list[Holding]
    ranges: bytes
    """The holdings' ranges as a request gives them. Empty if they are just the whole frame."""
    nbytes: int
    """Of the holdings."""


def held_frames(groups: Sequence[SpanGroup], tables: Sequence[SlotTable]) -> dict[int, list[HeldFrame]]:
    """For each slot, the frames that cover its spans, in the order in which its rank encodes them.

    Like a transfer, they refer to the reader's memory by address, so they must not outlive the landing.
    """
    frames: dict[int, list[HeldFrame]] = defaultdict(list)
    for group in groups:
        frames[group.slot] += _frames_of(group, tables[group.slot])
    for slot, own in frames.items():
        addresses = tables[slot].addresses
        own.sort(key=lambda frame: (addresses[frame.box], frame.part))
    return dict(frames)


def _frames_of(group: SpanGroup, table: SlotTable) -> list[HeldFrame]:
    itemsizes = np.array([spec.dtype.itemsize for spec in table.specs], np.int64)[table.spec_of]
    itemsizes = np.repeat(itemsizes, table.box_counts)
    box_bytes = table.shapes.rows(8, 1).prod(1) * itemsizes
    rows = split_spans(box_bytes[group.box], group.box_byte, group.nbytes)
    box = group.box[rows.span]
    address = group.address[rows.span] + rows.skipped
    order = np.lexsort([address, rows.part, box])
    box = box[order]
    address = address[order]
    part = rows.part[order]
    start = rows.start[order]
    stop = rows.stop[order]
    frame_bytes = rows.frame_bytes[order]

    # A row goes on with the holding before it if it follows that in memory, and comes later in the frame.
    new_frame = run_starts(box, part)
    new_holding = new_frame.copy()
    new_holding[1:] |= (address[1:] != (address + stop - start)[:-1]) | (start[1:] < stop[:-1])
    frames = []
    for first, last in pairwise([*np.flatnonzero(new_frame).tolist(), len(box)]):
        dtype = word_type(int(itemsizes[box[first]]))
        edges = pairwise([*(first + np.flatnonzero(new_holding[first:last])).tolist(), last])
        holdings = [
            _holding(int(address[low]), start[low:high], stop[low:high], dtype, group.device) for low, high in edges
        ]
        size = int(frame_bytes[first])
        nbytes = sum(holding.words.nbytes for holding in holdings)
        whole = len(holdings) == 1 and nbytes == size
        ranges = b"" if whole else np.column_stack([start[first:last], stop[first:last]]).astype("<u4").tobytes()
        frames.append(HeldFrame(int(box[first]), int(part[first]), size // dtype.itemsize, holdings, ranges, nbytes))
    return frames


def _holding(address: int, starts: np.ndarray, stops: np.ndarray, dtype: torch.dtype, device: torch.device) -> Holding:
    words = at_address(address, int((stops - starts).sum()) // dtype.itemsize, dtype, device)
    return Holding(words, starts // dtype.itemsize, stops // dtype.itemsize)
