"""A version's tensors, merged from its slots' manifests and proved complete before anything is read."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, pairwise
from math import prod
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from mx_plugins.errors import LayoutError, PullError
from mx_plugins.layout.box import Shape
from mx_plugins.layout.bulk import Boxes, Tuples
from mx_plugins.layout.read_plan import StoredBoxes
from mx_plugins.protocol.manifest import DTYPES, Manifest

MAX_VERSION_BYTES = 1 << 44


class TensorSpec(NamedTuple):
    """The shape and dtype of one of a version's tensors."""

    shape: Shape
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class SlotTable:
    """One manifest, with its addresses kept apart from its layout: only they differ between buffers and replicas."""

    def __init__(self, manifest: Manifest) -> None:
        tensors = manifest.tensors
        self.header = msgspec.structs.replace(manifest, tensors=[])
        self.names = [tensor.name for tensor in tensors]
        numbers: dict[tuple[Shape, str, int], int] = {}
        self.spec_of = np.array(
            [numbers.setdefault((each.full_shape, each.dtype, each.elsize), len(numbers)) for each in tensors], np.int64
        )
        """For each name, an index in `specs`."""
        for (_, dtype, itemsize), number in numbers.items():
            if dtype not in DTYPES or DTYPES[dtype].itemsize != itemsize:
                name = self.names[(self.spec_of == number).argmax()]
                raise PullError(f"the manifest from {manifest.metadata_endpoint} has a bad dtype or size for {name}")
        self.specs = [TensorSpec(shape, DTYPES[dtype]) for shape, dtype, _ in numbers]
        self.box_counts = np.array([len(tensor.shards) for tensor in tensors], np.int64)

        boxes = [box for tensor in tensors for box in tensor.shards]
        self.offsets = Tuples.of([box.shard_offset for box in boxes])
        self.shapes = Tuples.of([box.shape for box in boxes])
        self.addresses = np.array([box.addr for box in boxes], np.int64)
        self.devices = np.array([box.device_id for box in boxes], np.int64)
        _, firsts, place = np.unique(self.addresses, return_index=True, return_inverse=True)
        first = firsts[place]
        self.twins = np.where(self.devices[first] == self.devices, first, np.arange(len(boxes)))
        """For each box, the first one at its address. Tied names share one."""

        specs = msgspec.msgpack.encode([self.names, list(numbers)])
        self.layout_key = _digest(specs, self.spec_of, self.box_counts, *self.offsets, *self.shapes, self.twins)
        self.address_key = (manifest.agent_name, _digest(self.addresses, self.devices))


def _digest(*parts: bytes | np.ndarray) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()


class Catalog:
    """What a version holds. It has no addresses, so versions with the same layout share one."""

    def __init__(self, tables: Sequence[SlotTable]) -> None:
        names = list(chain.from_iterable(table.names for table in tables))
        if not names:
            raise PullError("the manifests describe no tensor")
        self.numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        tensor = np.fromiter(map(self.numbers.__getitem__, names), np.int64)
        self.specs = self._agreed_specs(tables, tensor)
        shapes = {name: spec.shape for name, spec in self.specs.items()}
        numels = Tuples.of(list(shapes.values())).rows(8, 1).prod(1, dtype=np.float64)
        if numels @ [spec.dtype.itemsize for spec in self.specs.values()] > MAX_VERSION_BYTES:
            raise PullError(f"the manifests describe more than {MAX_VERSION_BYTES >> 40} TiB")

        self.table_starts = np.cumsum([0, *(len(table.twins) for table in tables)])
        """A box's origin is its index among all the tables' boxes. These are the first of each table."""
        try:
            boxes = Boxes(
                shapes,
                np.repeat(tensor, np.concatenate([table.box_counts for table in tables])),
                Tuples.joined([table.offsets for table in tables]),
                Tuples.joined([table.shapes for table in tables]),
            )
            origins = self._origins(tables, boxes)
            kept = boxes.keep_distinct()
            boxes.prove_coverage()
        except LayoutError as error:
            raise PullError(f"the version is not complete. {error}") from None
        self.boxes = StoredBoxes(boxes.tensor_shapes, boxes.tensor, boxes.offset, boxes.shape, origins[kept])

    def _agreed_specs(self, tables: Sequence[SlotTable], tensor: np.ndarray) -> dict[str, TensorSpec]:
        numbers: dict[TensorSpec, int] = {}
        by_table = []
        for table in tables:
            own = np.array([numbers.setdefault(spec, len(numbers)) for spec in table.specs], np.int64)
            by_table.append(own[table.spec_of])
        claimed = np.concatenate(by_table)
        agreed = np.zeros(len(self.numbers), np.int64)
        agreed[tensor] = claimed
        disputed = tensor[agreed[tensor] != claimed]
        if len(disputed):
            raise PullError(f"the slots disagree on the shape or dtype of {list(self.numbers)[disputed[0]]}")
        specs = list(numbers)
        return {name: specs[number] for name, number in zip(self.numbers, agreed.tolist(), strict=True)}

    def _origins(self, tables: Sequence[SlotTable], boxes: Boxes) -> np.ndarray:
        starts = self.table_starts[:-1]
        twins = np.concatenate([table.twins + start for table, start in zip(tables, starts, strict=True)])
        origins = np.arange(len(twins))
        specs = list(self.specs.values())
        for box in np.flatnonzero(twins != origins):
            twin = twins[box]
            if specs[boxes.tensor[box]] == specs[boxes.tensor[twin]] and (boxes.shape[box] == boxes.shape[twin]).all():
                origins[box] = twin
        return origins

    @cached_property
    def ties(self) -> dict[str, str]:
        """For each name, the first name that has the same bytes. An empty tensor is tied to no other."""
        starts = np.searchsorted(self.boxes.tensor, np.arange(len(self.specs) + 1)).tolist()
        rows = np.column_stack([self.boxes.origin, self.boxes.offset])
        owners: dict[bytes, str] = {}
        ties = {}
        for name, (start, stop) in zip(self.specs, pairwise(starts), strict=True):
            ties[name] = owners.setdefault(rows[start:stop].tobytes(), name) if start < stop else name
        return ties
