"""A read plan, given memory: the scratch that bytes land in, the checks on them, and the copies that install them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from mx_plugins.errors import LayoutError
from mx_plugins.layout.bulk import Tuples, dot, run_starts
from mx_plugins.layout.read_plan import WantedBoxes, plan_reads
from mx_plugins.subscribe.casts import Cast, CastCheck
from mx_plugins.subscribe.catalog import Catalog, SlotTable
from mx_plugins.subscribe.portion import Scratch
from mx_plugins.subscribe.targets import Slice
from mx_plugins.transport.base import Batch
from mx_plugins.transport.memory import ALIGNMENT, Copies, SpreadCopies, allocate, memory_kind, work_beside

Streams = Mapping[torch.device, torch.cuda.Stream]


def current_streams() -> Streams:
    """The calling thread's CUDA streams, on which work that uses a target may still be queued."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return {torch.device("cuda", index): torch.cuda.current_stream(index) for index in range(count)}


class SpanGroup(NamedTuple):
    """The spans from one slot to one device, either all to scratch memory or all to the slices themselves."""

    slot: int
    device: torch.device
    direct: bool
    box: np.ndarray
    """An index in the slot's table."""
    box_byte: np.ndarray
    address: np.ndarray
    nbytes: np.ndarray


class _Tie(NamedTuple):
    """The same region of two tensors that are separate in the version, but fill the same memory here."""

    names: tuple[str, str]
    first: torch.Tensor
    second: torch.Tensor


class Landing:
    """Where the bytes for some slices arrive. It keeps the slices' storage alive, and holds no remote address.

    Args:
        catalog: Of the version.
        slices: As `Targets.slices` returns them.
        direct: Let bytes land in the slices themselves, unless they need a cast or would arrive in narrow rows.
        memory: Where the other bytes land. By default each of the slices' devices gets new scratch memory.
    """

    def __init__(self, catalog: Catalog, slices: Sequence[Slice], direct: bool, memory: Scratch | None = None) -> None:
        self._slices = slices
        self._dtypes = [catalog.specs[each.name].dtype for each in slices]
        devices = list(dict.fromkeys(each.tensor.device for each in slices))
        self.gpus = [device for device in devices if device.type == "cuda"]
        if self.gpus:
            work_beside(self.gpus[0])
        if memory:
            devices = [memory.device]
        twins = _twins(slices)
        wanted = self._wanted_boxes(catalog, devices, direct, twins)
        self._plan = plan_reads(catalog.boxes, wanted, ALIGNMENT)
        self.bytes_read = self._plan.nbytes

        sizes = zip(self._plan.scratch_bytes, devices, strict=True)
        scratch = [memory.take(size) if memory else allocate(size, device) for size, device in sizes]
        self._blocks = scratch + [each.tensor for each in slices]
        used = np.unique(self._plan.spans.block).tolist()
        self.scratch = [self._blocks[block] for block in used if block < len(scratch)]
        self.written_directly = [self._blocks[block] for block in used if block >= len(scratch)]
        self._groups = self._group_spans(catalog, devices, wanted)

        arrivals = list(self._arrivals())
        owners = self._plan.copies.wanted.tolist()
        casts = [
            Cast(slices[owner].name, values, slices[owner].tensor.dtype)
            for owner, values in zip(owners, arrivals, strict=True)
        ]
        self._casts = CastCheck(casts)
        self._ties = [tie for later, first in twins.items() for tie in self._ties_between(first, later, arrivals)]
        copies = zip(owners, self._destinations(wanted), arrivals, strict=True)
        pairs = [(view, values) for owner, view, values in copies if owner not in twins]
        self.pairs = pairs
        """What `install` copies: each part of a slice, and the values that have arrived for it."""
        self._copies = Copies(pairs) if self.gpus else SpreadCopies(pairs)
        self._synchronize()  # New scratch memory is zeroed on a stream, which the transport knows nothing of.

    def _wanted_boxes(
        self, catalog: Catalog, devices: list[torch.device], direct: bool, twins: dict[int, int]
    ) -> WantedBoxes:
        width = catalog.boxes.shape.shape[1]
        views = [each.tensor for each in self._slices]
        uncast = np.array([view.dtype == dtype for view, dtype in zip(views, self._dtypes, strict=True)], bool)
        may_be_direct = uncast & direct
        may_be_direct[[*twins.keys(), *twins.values()]] = False
        return WantedBoxes(
            tensor=np.array([catalog.numbers[each.name] for each in self._slices], np.int64),
            offset=Tuples.of([each.offset for each in self._slices]).rows(width, 0),
            shape=Tuples.of([view.shape for view in views]).rows(width, 1),
            strides=Tuples.of([view.stride() for view in views]).rows(width, 1),
            itemsize=np.array([dtype.itemsize for dtype in self._dtypes], np.int64),
            device=np.array([devices.index(view.device) if len(devices) > 1 else 0 for view in views], np.int64),
            direct=may_be_direct,
        )

    def _group_spans(self, catalog: Catalog, devices: list[torch.device], wanted: WantedBoxes) -> list[SpanGroup]:
        spans = self._plan.spans
        slot = np.searchsorted(catalog.table_starts, spans.origin, "right") - 1
        device = np.append(np.arange(len(devices)), wanted.device)[spans.block]
        direct = spans.block >= len(devices)
        address = np.array([block.data_ptr() for block in self._blocks], np.int64)[spans.block] + spans.block_byte
        order = np.lexsort([direct, device, slot])
        starts = np.flatnonzero(run_starts(slot[order], device[order], direct[order]))
        return [
            SpanGroup(
                slot=int(slot[rows[0]]),
                device=devices[device[rows[0]]],
                direct=bool(direct[rows[0]]),
                box=spans.origin[rows] - catalog.table_starts[slot[rows[0]]],
                box_byte=spans.origin_byte[rows],
                address=address[rows],
                nbytes=spans.nbytes[rows],
            )
            for rows in np.split(order, starts)[1:]
        ]

    def _arrivals(self) -> Iterator[torch.Tensor]:
        """For each of the plan's copies, a view of the values where they land."""
        copies = self._plan.copies
        typed: dict[tuple[int, torch.dtype], tuple[torch.Tensor, int]] = {}
        columns = (copies.wanted, copies.shape, copies.block, copies.block_start, copies.block_strides)
        for owner, shape, block, start, strides in zip(*(column.tolist() for column in columns), strict=True):
            dtype = self._dtypes[owner]
            if (block, dtype) not in typed:
                typed[block, dtype] = (self._blocks[block].view(dtype), int(self._blocks[block].storage_offset()))
            memory, base = typed[block, dtype]
            yield memory.as_strided(shape, strides, base + start)

    def _destinations(self, wanted: WantedBoxes) -> Iterator[torch.Tensor]:
        """For each of the plan's copies, the part of a slice that it fills."""
        copies = self._plan.copies
        bases = np.array([each.tensor.storage_offset() for each in self._slices], np.int64)
        all_strides = wanted.strides[copies.wanted]
        columns = (copies.wanted, copies.shape, all_strides, bases[copies.wanted] + dot(copies.offset, all_strides))
        for owner, shape, strides, start in zip(*(column.tolist() for column in columns), strict=True):
            yield self._slices[owner].tensor.as_strided(shape, strides, start)

    def _ties_between(self, first: int, second: int, arrivals: Sequence[torch.Tensor]) -> Iterator[_Tie]:
        """The two slices' tensors may be stored in different boxes, so each pair of regions that meet is compared."""
        copies = self._plan.copies
        names = (self._slices[first].name, self._slices[second].name)
        others = np.flatnonzero(copies.wanted == second)
        ends = copies.offset + copies.shape

        def region(row: int, start: np.ndarray, stop: np.ndarray) -> torch.Tensor:
            return arrivals[row][tuple(map(slice, start - copies.offset[row], stop - copies.offset[row]))]

        for row in np.flatnonzero(copies.wanted == first).tolist():
            starts = np.maximum(copies.offset[row], copies.offset[others])
            stops = np.minimum(ends[row], ends[others])
            for met in np.flatnonzero((stops > starts).all(1)):
                yield _Tie(
                    names, region(row, starts[met], stops[met]), region(int(others[met]), starts[met], stops[met])
                )

    @property
    def slots(self) -> set[int]:
        """Those that it reads from."""
        return {group.slot for group in self._groups}

    def span_groups(self, *, direct: bool) -> list[SpanGroup]:
        """The spans into scratch memory, or those into the slices themselves."""
        return [group for group in self._groups if group.direct == direct]

    def batches(self, tables: Sequence[SlotTable], *, direct: bool, slots: set[int] | None = None) -> list[Batch]:
        """Those spans as reads at the addresses of one version, from every slot or only from some."""
        batches = []
        for group in self.span_groups(direct=direct):
            if slots is not None and group.slot not in slots:
                continue
            table = tables[group.slot]
            header = table.header
            # ModelExpress's own trainers do not say which memory they serve from: it is the GPU's, if there is one.
            memory = header.memory or memory_kind(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
            spans = np.column_stack([table.addresses[group.box] + group.box_byte, group.address, group.nbytes])
            peer_devices = table.devices[group.box]
            for peer_device in np.unique(peer_devices).tolist():
                own = spans[peer_devices == peer_device]
                if not direct:  # A descriptor must stay inside one registration, and each slice may have its own.
                    own = _joined(own, header.arena)
                batches.append(Batch(header.agent_name, header.agent_metadata, memory, peer_device, group.device, own))
        return batches

    @property
    def has_checks(self) -> bool:
        return self._casts.needed or bool(self._ties)

    def check(self) -> None:
        """Raise `LayoutError` if the slices cannot hold what has arrived in scratch memory."""
        self._casts.run()
        for names, first, second in self._ties:
            if first.dtype != second.dtype or not torch.equal(first, second):
                raise LayoutError(f"{names[1]} and {names[0]} are tied here, but differ in the version")

    def wait_for(self, streams: Streams) -> None:
        """Call before the slices are written: neither the transport nor this thread's streams wait for the caller's."""
        for gpu in self.gpus:
            if gpu in streams:
                streams[gpu].synchronize()

    def install(self) -> None:
        """Copy what has arrived to the slices, and wait for it."""
        self._copies.run()
        self._synchronize()

    def uninstall(self) -> None:
        """The reverse of `install`, for slices that need no cast."""
        Copies((values, view) for view, values in self.pairs).run()
        self._synchronize()

    def _synchronize(self) -> None:
        for gpu in self.gpus:
            torch.cuda.current_stream(gpu).synchronize()


def _twins(slices: Sequence[Slice]) -> dict[int, int]:
    """For each slice that shows the same memory as an earlier one, the index of the first."""
    by_address = defaultdict(list)
    for number, each in enumerate(slices):
        by_address[each.tensor.device, each.tensor.data_ptr()].append(number)
    return {later: first for first, *others in by_address.values() for later in others}


def _joined(spans: np.ndarray, arena: tuple[int, int]) -> np.ndarray:
    """Merge spans that follow each other at both ends, and lie in the range that the peer registered as a whole."""
    remote, local, length = spans.T
    follows = (remote[1:] == (remote + length)[:-1]) & (local[1:] == (local + length)[:-1])
    follows &= (remote[:-1] >= arena[0]) & (remote[1:] < arena[1])
    starts = np.flatnonzero(np.concatenate([[True], ~follows]))
    return np.column_stack([remote[starts], local[starts], np.add.reduceat(length, starts)])
