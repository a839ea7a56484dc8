"""Read plans: which bytes of which boxes land where, and the copies that then install them."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from mx_plugins.errors import LayoutError, suggestion
from mx_plugins.layout.box import Box
from mx_plugins.layout.bulk import Tuples, dot, expand, run_starts, strides_of
from mx_plugins.layout.shards import held_boxes, local_tensor
from mx_plugins.subscribe.catalog import Catalog, Table
from mx_plugins.transport.base import Batch
from mx_plugins.transport.memory import ALIGNMENT, Copies, SpreadCopies, allocate, memory_kind

DESCRIPTOR_BYTES = 16 << 10
"""About what a descriptor costs. Narrower gaps between the rows of a column slice are read rather than skipped."""
FREE_DESCRIPTORS = 4096
"""A plan with no more than this reads exactly what it needs, however narrow the gaps."""


def _wanted(catalog: Catalog, targets: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor, Box]]:
    """Each box that the targets hold, with the view that holds it."""
    filled: dict[object, str] = {}
    for name, target in targets.items():
        kind = catalog.kinds.get(name)
        if kind is None:
            raise LayoutError(f"the version has no tensor {name}{suggestion(name, catalog.kinds)}")
        if kind.shape != target.shape:
            raise LayoutError(f"{name} has the shape {kind.shape} in the version but {tuple(target.shape)} here")
        local = local_tensor(name, target).detach()
        shape, strides = local.shape, local.stride()
        if 0 in strides and any(stride == 0 and size > 1 for size, stride in zip(shape, strides, strict=True)):
            raise LayoutError(f"{name} is an expanded view, whose elements share memory, and cannot be filled")
        twin = filled.setdefault((local.device, local.data_ptr(), shape, strides), name)
        if twin == name:
            for box, place in held_boxes(name, target):
                yield name, local if box.shape == shape else local[place.within(Box.whole(shape))], box
        elif local.numel() and catalog.identity(twin) != catalog.identity(name):
            raise LayoutError(f"{name} and {twin} are tied here, but are separate tensors in the version")


class _Reads:
    """Where the wanted boxes meet the version's: a row in each array for each overlap, in the sources' order."""

    def __init__(self, catalog: Catalog, names: Sequence[str], views: Sequence[torch.Tensor], held: Sequence[Box]):
        boxes, width = catalog.boxes, catalog.boxes.width
        tensor = np.array([catalog.numbers[name] for name in names])
        low = Tuples.of([box.offset for box in held]).rows(width, 0)
        high = low + Tuples.of([box.shape for box in held]).rows(width, 1)
        view, box = expand(np.diff(catalog.starts)[tensor])
        box += catalog.starts[tensor[view]]
        start = np.maximum(low[view], boxes.offset[box])
        shape = np.minimum(high[view], boxes.offset[box] + boxes.shape[box]) - start
        met = np.flatnonzero((shape > 0).all(1))
        self.devices = list(dict.fromkeys(each.device for each in views))
        device = np.array([self.devices.index(each.device) for each in views])[view[met]]
        keys = [catalog.parts[box[met]], device, *(start[met] - boxes.offset[box[met]]).T, *shape[met].T]
        order = np.lexsort(keys[::-1])
        self.leads = run_starts(*(key[order] for key in keys))
        """False for a row that wants the same bytes as the one before it, as tied names do. They are read once."""
        met = met[order]
        view, box = view[met], box[met]
        self.view, self.device, self.part = view, device[order], catalog.parts[box]
        self.shape, self.offset, self.box_shape = shape[met], start[met] - boxes.offset[box], boxes.shape[box]
        self.dtypes = [catalog.kinds[name].dtype for name in names]
        self.itemsize = np.array([dtype.itemsize for dtype in self.dtypes])[view]
        self.to_strides = Tuples.of([each.stride() for each in views]).rows(width, 1)[view]
        self.to_start = dot(start[met] - low[view], self.to_strides)
        """In elements, from the start of the view."""


def _grid(shape: np.ndarray, *strides: np.ndarray) -> np.ndarray:
    """How a region falls into runs that are contiguous under all these strides: its shape, with 1 within a run."""
    broken = (shape > 1) & (np.array(strides) != strides_of(shape)).any(0)
    return np.where(np.logical_or.accumulate(broken[:, ::-1], 1)[:, ::-1], shape, 1)


def _widened(reads: _Reads, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The offset and shape to read: the contiguous part of the box around a region, where that is cheaper."""
    counts = _grid(reads.shape, strides_of(reads.box_shape)).prod(1)
    inner = (reads.shape > 1).cumsum(1) > (reads.shape > 1)
    extra = (np.where(inner, reads.box_shape, reads.shape).prod(1) - reads.shape.prod(1)) * reads.itemsize
    economise = (counts[reads.leads] - 1).sum() > FREE_DESCRIPTORS
    inner &= (economise & allowed & (counts > 1) & (extra < counts * DESCRIPTOR_BYTES))[:, None]
    return np.where(inner, 0, reads.offset), np.where(inner, reads.box_shape, reads.shape)


class Plan:
    """Holds no remote address, so it serves every buffer, replica and version with the same layout.

    Bytes land in scratch memory, in the source's order, and `install` copies them to the targets. With `direct` they
    land in the targets themselves, unless they need a cast or would arrive in narrow rows.
    """

    def __init__(self, catalog: Catalog, targets: Mapping[str, torch.Tensor], direct: bool) -> None:
        self.memory: list[torch.Tensor] = []
        """What the transport writes to."""
        self._groups: list[tuple[int, torch.device, bool, np.ndarray]] = []
        self._installs: Copies | SpreadCopies = Copies(())
        self.bytes_read, self.gpus = 0, set[torch.device]()
        if not (wanted := list(_wanted(catalog, targets))):
            return
        names, views, held = zip(*wanted, strict=True)
        self._views = views  # Keeps the targets' storage alive.
        reads = _Reads(catalog, names, views, held)
        self.gpus = {device for device in reads.devices if device.type == "cuda"}
        leader = np.flatnonzero(reads.leads)[reads.leads.cumsum() - 1]
        staged = ~_lands_directly(reads, views)[leader] if direct else np.ones(len(leader), bool)
        offset, shape = _widened(reads, staged)

        # Each row's bytes arrive in one of `self.memory`, at a start and with strides that count elements.
        landing, start = np.zeros_like(leader), reads.to_start.copy()
        strides = np.where(staged[:, None], strides_of(shape), reads.to_strides)
        sizes = -(-shape.prod(1) * reads.itemsize // ALIGNMENT) * ALIGNMENT
        for number, device in enumerate(reads.devices):
            if (own := reads.leads & staged & (reads.device == number)).any():
                landing[own], start[own] = len(self.memory), (sizes[own].cumsum() - sizes[own]) // reads.itemsize[own]
                self.memory.append(allocate(int(sizes[own].sum()), device))
        written, index = np.unique(reads.view[reads.leads & ~staged], return_inverse=True)
        landing[reads.leads & ~staged] = len(self.memory) + index
        self.memory += [views[view] for view in written]

        arrived = landing[leader], (start + dot(reads.offset - offset, strides))[leader], strides[leader]
        copies = self._copies(reads, views, staged | ~reads.leads, *arrived)
        self._installs = Copies(copies) if self.gpus else SpreadCopies(copies)
        address = np.array([each.data_ptr() for each in self.memory])[landing] + start * reads.itemsize
        self._find_spans(catalog, reads, staged, offset, shape, address, strides)

    def _copies(
        self, reads: _Reads, views: Sequence[torch.Tensor], chosen: np.ndarray, *arrived: np.ndarray
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        typed: dict[tuple[int, torch.dtype], tuple[torch.Tensor, int]] = {}
        to_start = np.array([each.storage_offset() for each in views])[reads.view] + reads.to_start
        columns = (
            column[chosen].tolist() for column in (reads.view, reads.shape, reads.to_strides, to_start, *arrived)
        )
        for view, shape, to_strides, to, landing, start, strides in zip(*columns, strict=True):
            if (key := (landing, reads.dtypes[view])) not in typed:
                typed[key] = self.memory[landing].view(key[1]), int(self.memory[landing].storage_offset())
            memory, base = typed[key]
            yield views[view].as_strided(shape, to_strides, to), memory.as_strided(shape, strides, base + start)

    def _find_spans(self, catalog: Catalog, reads: _Reads, staged: np.ndarray, *landing: np.ndarray) -> None:
        """For each contiguous run: the box's index in its table, the offset in it, the local address and the length."""
        offset, shape, address, strides = landing
        from_strides = strides_of(reads.box_shape)
        grid = _grid(shape, from_strides, strides)
        row, run = expand(grid.prod(1) * reads.leads)
        at, size = run[:, None] // strides_of(grid)[row] % grid[row], reads.itemsize[row]
        table = np.searchsorted(catalog.table_starts, reads.part[row], "right") - 1
        spans = np.column_stack(
            [
                reads.part[row] - catalog.table_starts[table],
                dot(offset[row] + at, from_strides[row]) * size,
                address[row] + dot(at, strides[row]) * size,
                (shape // grid).prod(1)[row] * size,
            ]
        )
        self.bytes_read = int(spans[:, 3].sum())
        keys = table, reads.device[row], staged[row]
        order = np.lexsort(keys[::-1])
        for group in np.split(order, np.flatnonzero(run_starts(*(key[order] for key in keys)))[1:]):
            number, device, scratch = (key[group[0]].item() for key in keys)
            self._groups.append((number, reads.devices[device], scratch, spans[group]))

    def batches(self, tables: Sequence[Table]) -> Iterator[Batch]:
        """The reads, at the addresses of one version."""
        for number, device, scratch, rows in self._groups:
            table = tables[number]
            header, devices = table.header, table.devices[rows[:, 0]]
            # ModelExpress's own trainers do not say which memory they serve from: it is the GPU's, if there is one.
            memory = header.memory or memory_kind(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
            spans = np.column_stack([table.addresses[rows[:, 0]] + rows[:, 1], rows[:, 2:]])
            for source in set(devices.tolist()):
                joined = _join(spans[devices == source], header.arena if scratch else (0, 0))
                yield Batch(header.agent_name, header.agent_metadata, memory, source, device, joined)

    def install(self) -> None:
        self._installs.run()
        self.synchronize()

    def synchronize(self) -> None:
        """The transport ignores CUDA streams, so their work on this memory must be over before it writes."""
        for gpu in self.gpus:
            torch.cuda.current_stream(gpu).synchronize()


def _lands_directly(reads: _Reads, views: Sequence[torch.Tensor]) -> np.ndarray:
    uncast = np.array([view.dtype == dtype for view, dtype in zip(views, reads.dtypes, strict=True)])[reads.view]
    counts = _grid(reads.shape, strides_of(reads.box_shape), reads.to_strides).prod(1)
    return uncast & ((counts == 1) | (reads.shape.prod(1) * reads.itemsize >= counts * DESCRIPTOR_BYTES))


def _join(spans: np.ndarray, arena: tuple[int, int]) -> np.ndarray:
    """Merge spans that follow each other at both ends. A descriptor must stay inside one registration."""
    remote, local, length = spans.T
    follows = (remote[1:] == (remote + length)[:-1]) & (local[1:] == (local + length)[:-1])
    follows &= (remote[:-1] >= arena[0]) & (remote[1:] < arena[1])
    starts = np.flatnonzero(np.concatenate([[True], ~follows]))
    return np.column_stack([remote[starts], local[starts], np.add.reduceat(length, starts)])
