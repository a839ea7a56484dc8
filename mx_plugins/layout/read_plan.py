"""Read plans: which stored bytes land where, and the copies that then install them.

A plan is plain data. It names no address, so it serves every buffer, replica and version that has the same layout.
Each class here is a table with one array for each column. Offsets, shapes and strides are matrices of equal width.
"""

from dataclasses import dataclass

import numpy as np

from mx_plugins.layout.bulk import dot, expand, run_starts, strides_of

DESCRIPTOR_BYTES = 16 << 10
"""About what a descriptor costs. Narrower gaps between the rows of a column slice are read rather than skipped."""
FREE_DESCRIPTORS = 4096
"""A plan with no more than this reads exactly what it needs, however narrow the gaps."""


@dataclass(frozen=True)
class StoredBoxes:
    """The boxes of a version, sorted by tensor and offset. Each is stored contiguously, in row-major order."""

    tensor_shapes: np.ndarray
    """Unlike the columns below, it has a row for each tensor."""
    tensor: np.ndarray
    offset: np.ndarray
    shape: np.ndarray
    origin: np.ndarray
    """A number for the memory that holds the box. The boxes of tied names have the same."""


@dataclass(frozen=True)
class WantedBoxes:
    """The boxes that a reader wants, each of which fills one strided view."""

    tensor: np.ndarray
    offset: np.ndarray
    shape: np.ndarray
    strides: np.ndarray
    """Of the view, in elements."""
    itemsize: np.ndarray
    """Of the stored elements, in bytes."""
    device: np.ndarray
    """Devices are numbered from 0, without gaps."""
    direct: np.ndarray
    """Whether bytes may land in the view itself."""


@dataclass(frozen=True)
class Spans:
    """Contiguous runs of bytes to read.

    They land in blocks of memory. The first blocks are the scratch memory of each device, and the wanted views follow.
    """

    origin: np.ndarray
    origin_byte: np.ndarray
    block: np.ndarray
    block_byte: np.ndarray
    nbytes: np.ndarray


@dataclass(frozen=True)
class LocalCopies:
    """Regions to copy from the blocks where they landed to the wanted views."""

    wanted: np.ndarray
    offset: np.ndarray
    """Within the wanted box."""
    shape: np.ndarray
    block: np.ndarray
    block_start: np.ndarray
    """In elements, as the strides are."""
    block_strides: np.ndarray


@dataclass(frozen=True)
class ReadPlan:
    """Everything that it takes to fill the wanted views: read the spans, then make the copies."""

    scratch_bytes: tuple[int, ...]
    """For each device."""
    spans: Spans
    copies: LocalCopies

    @property
    def nbytes(self) -> int:
        return int(self.spans.nbytes.sum())


@dataclass(frozen=True)
class _Overlaps:
    """Where wanted boxes meet stored ones, in the order of the stored bytes."""

    wanted: np.ndarray
    origin: np.ndarray
    shape: np.ndarray
    wanted_offset: np.ndarray
    stored_offset: np.ndarray
    stored_shape: np.ndarray
    leads: np.ndarray
    """False for a row that wants the same bytes on the same device as the row before it. They are read once."""


@dataclass(frozen=True)
class _Reads:
    """For each overlap that leads: the region of its stored box that is read, and where that lands."""

    offset: np.ndarray
    shape: np.ndarray
    block: np.ndarray
    block_start: np.ndarray
    block_strides: np.ndarray


def plan_reads(stored: StoredBoxes, wanted: WantedBoxes, alignment: int) -> ReadPlan:
    """Plan how to fill the wanted boxes.

    Bytes land in scratch memory, in their stored order, unless they may land directly and arrive in wide enough rows.

    Args:
        stored: Boxes that cover their tensors exactly once.
        wanted: Boxes that lie inside those tensors, none of them empty.
        alignment: Of each region in scratch memory, in bytes.
    """
    overlaps = _find_overlaps(stored, wanted)
    leaders = _Overlaps(**{name: column[overlaps.leads] for name, column in vars(overlaps).items()})
    read_of = overlaps.leads.cumsum() - 1
    direct = _arrives_in_wide_rows(leaders, wanted)
    direct[read_of[~wanted.direct[overlaps.wanted]]] = False
    reads, scratch_bytes = _place_reads(leaders, wanted, direct, alignment)

    copied = ~(overlaps.leads & direct[read_of])
    read = read_of[copied]
    margin = overlaps.stored_offset[copied] - reads.offset[read]
    copies = LocalCopies(
        wanted=overlaps.wanted[copied],
        offset=overlaps.wanted_offset[copied],
        shape=overlaps.shape[copied],
        block=reads.block[read],
        block_start=reads.block_start[read] + dot(margin, reads.block_strides[read]),
        block_strides=reads.block_strides[read],
    )
    return ReadPlan(scratch_bytes, _split_into_spans(leaders, reads, wanted.itemsize[leaders.wanted]), copies)


def _extent(boxes: StoredBoxes | WantedBoxes, tensor_shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last element of each box, if all the tensors are flattened and laid end to end."""
    numels = tensor_shapes.prod(1)
    strides = strides_of(tensor_shapes)[boxes.tensor]
    first = (numels.cumsum() - numels)[boxes.tensor] + dot(boxes.offset, strides)
    return first, first + dot(boxes.shape - 1, strides)


def _candidates(stored: StoredBoxes, wanted: WantedBoxes) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a wanted box and a stored one that may meet. All pairs of a tensor's would be too many."""
    stored_first, stored_last = _extent(stored, stored.tensor_shapes)
    wanted_first, wanted_last = _extent(wanted, stored.tensor_shapes)
    start = np.searchsorted(np.maximum.accumulate(stored_last), wanted_first, "left")
    stop = np.searchsorted(stored_first, wanted_last, "right")
    want, nth = expand(stop - start)
    return want, start[want] + nth


def _find_overlaps(stored: StoredBoxes, wanted: WantedBoxes) -> _Overlaps:
    want, box = _candidates(stored, wanted)
    start = np.maximum(wanted.offset[want], stored.offset[box])
    stop = np.minimum((wanted.offset + wanted.shape)[want], (stored.offset + stored.shape)[box])
    rows = np.flatnonzero((stop > start).all(1))

    stored_offset = start[rows] - stored.offset[box[rows]]
    shape = stop[rows] - start[rows]
    keys = [stored.origin[box[rows]], wanted.device[want[rows]], *stored_offset.T, *shape.T]
    order = np.lexsort(keys[::-1])
    rows = rows[order]
    return _Overlaps(
        wanted=want[rows],
        origin=stored.origin[box[rows]],
        shape=shape[order],
        wanted_offset=start[rows] - wanted.offset[want[rows]],
        stored_offset=stored_offset[order],
        stored_shape=stored.shape[box[rows]],
        leads=run_starts(*(key[order] for key in keys)),
    )


def _run_grid(shape: np.ndarray, *strides: np.ndarray) -> np.ndarray:
    """How regions fall into runs that are contiguous under all these strides: their shapes, with 1 within a run."""
    breaks = (shape > 1) & (np.array(strides) != strides_of(shape)).any(0)
    at_or_outside_a_break = np.logical_or.accumulate(breaks[:, ::-1], 1)[:, ::-1]
    return np.where(at_or_outside_a_break, shape, 1)


def _arrives_in_wide_rows(leaders: _Overlaps, wanted: WantedBoxes) -> np.ndarray:
    runs = _run_grid(leaders.shape, strides_of(leaders.stored_shape), wanted.strides[leaders.wanted]).prod(1)
    nbytes = leaders.shape.prod(1) * wanted.itemsize[leaders.wanted]
    return (runs == 1) | (nbytes >= runs * DESCRIPTOR_BYTES)


def _dimensions_to_widen(leaders: _Overlaps, itemsize: np.ndarray) -> np.ndarray:
    """Marks where the contiguous part of a stored box around a region is cheaper to read than the region alone."""
    runs = _run_grid(leaders.shape, strides_of(leaders.stored_shape)).prod(1)
    if (runs - 1).sum() <= FREE_DESCRIPTORS:
        return np.zeros(leaders.shape.shape, bool)
    spread = leaders.shape > 1
    inner = spread.cumsum(1) > spread  # The dimensions after the first that is longer than 1.
    widened = np.where(inner, leaders.stored_shape, leaders.shape)
    extra_bytes = (widened.prod(1) - leaders.shape.prod(1)) * itemsize
    pays = (runs > 1) & (extra_bytes < runs * DESCRIPTOR_BYTES)
    return inner & pays[:, None]


def _place_reads(
    leaders: _Overlaps, wanted: WantedBoxes, direct: np.ndarray, alignment: int
) -> tuple[_Reads, tuple[int, ...]]:
    """Returns the reads, and the scratch memory that they take on each device."""
    itemsize = wanted.itemsize[leaders.wanted]
    device = wanted.device[leaders.wanted]
    view_strides = wanted.strides[leaders.wanted]
    widen = _dimensions_to_widen(leaders, itemsize) & ~direct[:, None]
    shape = np.where(widen, leaders.stored_shape, leaders.shape)
    nbytes = shape.prod(1) * itemsize
    nbytes += -nbytes % alignment

    start = dot(leaders.wanted_offset, view_strides)
    scratch_bytes = []
    for number in range(wanted.device.max(initial=-1) + 1):
        own = ~direct & (device == number)
        start[own] = (nbytes[own].cumsum() - nbytes[own]) // itemsize[own]
        scratch_bytes.append(int(nbytes[own].sum()))
    reads = _Reads(
        offset=np.where(widen, 0, leaders.stored_offset),
        shape=shape,
        block=np.where(direct, len(scratch_bytes) + leaders.wanted, device),
        block_start=start,
        block_strides=np.where(direct[:, None], view_strides, strides_of(shape)),
    )
    return reads, tuple(scratch_bytes)


def _split_into_spans(leaders: _Overlaps, reads: _Reads, itemsize: np.ndarray) -> Spans:
    stored_strides = strides_of(leaders.stored_shape)
    grid = _run_grid(reads.shape, stored_strides, reads.block_strides)
    read, nth = expand(grid.prod(1))
    position = nth[:, None] // strides_of(grid)[read] % grid[read]
    return Spans(
        origin=leaders.origin[read],
        origin_byte=dot(reads.offset[read] + position, stored_strides[read]) * itemsize[read],
        block=reads.block[read],
        block_byte=(reads.block_start[read] + dot(position, reads.block_strides[read])) * itemsize[read],
        nbytes=(reads.shape // grid).prod(1)[read] * itemsize[read],
    )
