"""Read plans: which bytes of which boxes land where, and the copies that then install them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch

from mx_plugins.errors import LayoutError, suggestion
from mx_plugins.layout.box import Box, Shape, row_major_strides
from mx_plugins.layout.shards import held_boxes, local_tensor
from mx_plugins.subscribe.catalog import Entry, Part, Table
from mx_plugins.transport.memory import Copies, aligned, allocate, memory_kind
from mx_plugins.transport.nixl import Batch

DESCRIPTOR_BYTES = 16 << 10
"""About what a descriptor costs. Narrower gaps between the rows of a column slice are read rather than skipped."""
FREE_DESCRIPTORS = 4096
"""A plan with no more than this reads exactly what it needs, however narrow the gaps."""


@dataclass(slots=True)
class _Read:
    part: Part
    box: Box
    region: Box
    dtype: torch.dtype
    device: torch.device
    targets: list[torch.Tensor]

    def rows(self, to_strides: Shape | None = None) -> int:
        """How many leading dimensions of the region are not contiguous at both ends."""
        shape = self.region.shape
        ends = zip(
            shape,
            row_major_strides(shape),
            row_major_strides(self.box.shape),
            to_strides or row_major_strides(shape),
            strict=True,
        )
        return max(
            (dim + 1 for dim, (size, *strides) in enumerate(ends) if size > 1 and len(set(strides)) > 1), default=0
        )

    def descriptors(self, to_strides: Shape | None = None) -> int:
        return 1 if to_strides is None and self.region == self.box else prod(self.region.shape[: self.rows(to_strides)])

    def widened(self) -> Box:
        """The smallest contiguous part of the box around the region."""
        cut = next(dim + 1 for dim, size in enumerate(self.region.shape) if size > 1)
        return Box(self.region.offset[:cut] + self.box.offset[cut:], self.region.shape[:cut] + self.box.shape[cut:])

    def spans(self, landing: torch.Tensor) -> list[tuple[int, int, int, int]]:
        """For each contiguous run: the box's address index, the offset in it, the local address and the length."""
        if self.region == self.box and landing.is_contiguous():
            return [(self.part.address, 0, landing.data_ptr(), landing.nbytes)]
        size, strides = self.dtype.itemsize, row_major_strides(self.box.shape)
        rows = self.rows(landing.stride())
        runs = [(self.region.position(self.box.offset, strides), 0)]
        for count, step, to_step in zip(self.region.shape[:rows], strides, landing.stride(), strict=False):
            runs = [(at + i * step, to + i * to_step) for at, to in runs for i in range(count)]
        address, length = landing.data_ptr(), prod(self.region.shape[rows:]) * size
        return [(self.part.address, at * size, address + to * size, length) for at, to in runs]


class _Group(NamedTuple):
    table: int
    device: torch.device
    scratch: bool


def _find_reads(catalog: Mapping[str, Entry], targets: Mapping[str, torch.Tensor]) -> list[_Read]:
    reads: dict[object, _Read] = {}
    filled: dict[object, tuple[str, Entry]] = {}
    for name, target in targets.items():
        entry = catalog.get(name)
        if entry is None:
            raise LayoutError(f"the version has no tensor {name}{suggestion(name, catalog)}")
        if entry.shape != tuple(target.shape):
            raise LayoutError(f"{name} has the shape {entry.shape} in the version but {tuple(target.shape)} here")
        local = local_tensor(name, target).detach()
        if any(stride == 0 and size > 1 for size, stride in zip(local.shape, local.stride(), strict=True)):
            raise LayoutError(f"{name} is an expanded view, whose elements share memory, and cannot be filled")
        twin, same = filled.setdefault((local.device, local.data_ptr(), local.shape, local.stride()), (name, entry))
        if twin != name and local.numel():
            if same != entry:
                raise LayoutError(f"{name} and {twin} are tied here, but are separate tensors in the version")
            continue
        device, strides = local.device, local.stride()
        for wanted, place in held_boxes(name, target):
            start = local.storage_offset() + place.position((0,) * local.ndim, strides)
            for box, part in entry.parts.items():
                if (region := box if wanted.shape == entry.shape else box.intersect(wanted)) is not None:
                    view = local.as_strided(region.shape, strides, start + region.position(wanted.offset, strides))
                    if read := reads.get((part, region, device)):
                        read.targets.append(view)
                    else:
                        reads[part, region, device] = _Read(part, box, region, entry.dtype, device, [view])
    return sorted(reads.values(), key=attrgetter("part"))


class Plan:
    """Holds no remote address, so it serves every buffer, replica and version with the same layout.

    Bytes land in scratch memory, in the source's order, and `install` copies them to the targets. With `direct` they
    land in the targets themselves, unless they need a cast or would arrive in narrow rows.
    """

    def __init__(self, catalog: Mapping[str, Entry], targets: Mapping[str, torch.Tensor], direct: bool) -> None:
        reads = _find_reads(catalog, targets)
        economise = sum(read.descriptors() for read in reads) > len(reads) + FREE_DESCRIPTORS
        spans: dict[_Group, list[tuple[int, int, int, int]]] = defaultdict(list)
        self.memory: list[torch.Tensor] = []
        """What the transport writes to."""
        installs: list[tuple[torch.Tensor, torch.Tensor]] = []
        staged: list[tuple[_Read, Box, int]] = []
        sizes: dict[torch.device, int] = defaultdict(int)
        for read in reads:
            wanted, size = read.region, read.dtype.itemsize
            if direct and _lands_directly(read):
                spans[_Group(read.part.table, read.device, False)] += read.spans(read.targets[0])
                self.memory.append(read.targets[0])
                installs += [(target, read.targets[0]) for target in read.targets[1:]]
                continue
            count = read.descriptors()
            if economise and count > 1 and (read.widened().numel - wanted.numel) * size < count * DESCRIPTOR_BYTES:
                read.region = read.widened()
            staged.append((read, wanted, sizes[read.device]))
            sizes[read.device] += aligned(read.region.numel * size)
        scratch = {device: allocate(nbytes, device) for device, nbytes in sizes.items()}
        self.memory += scratch.values()
        kinds = {(read.device, read.dtype) for read, _, _ in staged}
        arenas = {(device, dtype): scratch[device].view(dtype) for device, dtype in kinds}
        for read, wanted, start in staged:
            shape = read.region.shape
            landing = arenas[read.device, read.dtype].as_strided(
                shape, row_major_strides(shape), start // read.dtype.itemsize
            )
            spans[_Group(read.part.table, read.device, True)] += read.spans(landing)
            value = landing if wanted == read.region else landing[wanted.within(read.region)]
            installs += [(target, value) for target in read.targets]
        self._installs = Copies(installs)
        self._spans = {group: np.array(rows, np.int64) for group, rows in spans.items()}
        self.bytes_read = sum(int(rows[:, 3].sum()) for rows in self._spans.values())
        self.gpus = {read.device for read in reads if read.device.type == "cuda"}

    def batches(self, tables: Sequence[Table]) -> Iterator[Batch]:
        """The reads, at the addresses of one version."""
        for group, rows in self._spans.items():
            table = tables[group.table]
            manifest, devices = table.manifest, table.devices[rows[:, 0]]
            # ModelExpress's own trainers do not say which memory they serve from: it is the GPU's, if there is one.
            memory = manifest.memory or memory_kind(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
            spans = np.column_stack([table.addresses[rows[:, 0]] + rows[:, 1], rows[:, 2:]])
            for device in np.unique(devices).tolist():
                joined = _join(spans[devices == device], manifest.arena if group.scratch else (0, 0))
                yield Batch(manifest.agent_name, manifest.agent_metadata, memory, device, group.device, joined)

    def install(self) -> None:
        self._installs.run()
        self.synchronize()

    def synchronize(self) -> None:
        """The transport ignores CUDA streams, so their work on this memory must be over before it writes."""
        for gpu in self.gpus:
            torch.cuda.current_stream(gpu).synchronize()


def _lands_directly(read: _Read) -> bool:
    target = read.targets[0]
    count = read.descriptors(target.stride())
    return target.dtype == read.dtype and (count == 1 or target.nbytes >= count * DESCRIPTOR_BYTES)


def _join(spans: np.ndarray, arena: tuple[int, int]) -> np.ndarray:
    """Merge spans that follow each other at both ends. A descriptor must stay inside one registration."""
    remote, local, length = spans.T
    follows = (remote[1:] == (remote + length)[:-1]) & (local[1:] == (local + length)[:-1])
    follows &= (remote[:-1] >= arena[0]) & (remote[1:] < arena[1])
    starts = np.flatnonzero(np.concatenate([[True], ~follows]))
    return np.column_stack([remote[starts], local[starts], np.add.reduceat(length, starts)])
