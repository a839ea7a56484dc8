"""A version's tensors, merged from its slots' manifests and proved complete before anything is read."""

import hashlib
from collections.abc import Sequence
from itertools import chain
from math import prod
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from mx_plugins.errors import LayoutError, PullError
from mx_plugins.layout.box import Shape
from mx_plugins.layout.bulk import Boxes, Tuples
from mx_plugins.protocol.manifest import DTYPES, Manifest

MAX_VERSION_BYTES = 1 << 44


class Kind(NamedTuple):
    shape: Shape
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Table:
    """One manifest, with its addresses kept apart from its layout: only they differ between buffers and replicas."""

    def __init__(self, manifest: Manifest) -> None:
        tensors = manifest.tensors
        self.header = msgspec.structs.replace(manifest, tensors=[])
        self.names = [tensor.name for tensor in tensors]
        kinds: dict[tuple[Shape, str, int], int] = {}
        self.kind_of = np.array(
            [kinds.setdefault((each.full_shape, each.dtype, each.elsize), len(kinds)) for each in tensors], np.int64
        )
        for (_, dtype, size), kind in kinds.items():
            if dtype not in DTYPES or DTYPES[dtype].itemsize != size:
                name = self.names[(self.kind_of == kind).argmax()]
                raise PullError(f"the manifest from {manifest.metadata_endpoint} has a bad dtype or size for {name}")
        self.kinds = [Kind(shape, DTYPES[dtype]) for shape, dtype, _ in kinds]
        shards = [shard for tensor in tensors for shard in tensor.shards]
        self.counts = np.array([len(tensor.shards) for tensor in tensors], np.int64)
        self.offsets = Tuples.of([shard.shard_offset for shard in shards])
        self.shapes = Tuples.of([shard.shape for shard in shards])
        self.addresses = np.array([shard.addr for shard in shards], np.int64)
        self.devices = np.array([shard.device_id for shard in shards], np.int64)
        _, first, place = np.unique(self.addresses, return_index=True, return_inverse=True)
        self.twins = np.where(self.devices[first[place]] == self.devices, first[place], np.arange(len(shards)))
        """For each box, the first one at its address. Tied names share one."""
        described = msgspec.msgpack.encode([self.names, list(kinds)])
        self.layout_key = _digest(described, self.kind_of, self.counts, *self.offsets, *self.shapes, self.twins)
        self.address_key = manifest.agent_name, _digest(self.addresses, self.devices)


def _digest(*parts: bytes | np.ndarray) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()


class Catalog:
    """The boxes are sorted by tensor. Each has a part, which says where its bytes are: a table, and an index in it."""

    def __init__(self, tables: Sequence[Table]) -> None:
        names = list(chain.from_iterable(table.names for table in tables))
        self.numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        tensor = np.fromiter(map(self.numbers.__getitem__, names), np.int64)
        self.kinds = self._agreed_kinds(tables, tensor)
        if not self.kinds:
            raise PullError("the manifests describe no tensor")
        sizes = Tuples.of([kind.shape for kind in self.kinds.values()]).rows(8, 1).prod(1, dtype=np.float64)
        if sizes @ [kind.dtype.itemsize for kind in self.kinds.values()] > MAX_VERSION_BYTES:
            raise PullError(f"the manifests describe more than {MAX_VERSION_BYTES >> 40} TiB")
        try:
            self.boxes = Boxes(
                {name: kind.shape for name, kind in self.kinds.items()},
                np.repeat(tensor, np.concatenate([table.counts for table in tables])),
                Tuples.joined([table.offsets for table in tables]),
                Tuples.joined([table.shapes for table in tables]),
            )
            self.table_starts = np.cumsum([0, *(len(table.twins) for table in tables)])
            self.parts = self._parts(tables)[self.boxes.keep_distinct()]
            self.boxes.prove_coverage()
        except LayoutError as error:
            raise PullError(f"the version is not complete. {error}") from None
        self.starts = np.searchsorted(self.boxes.tensor, np.arange(len(self.kinds) + 1))
        """Of each tensor's boxes."""
        self.kinds = {name: kind for name, kind in self.kinds.items() if 0 not in kind.shape}

    def _agreed_kinds(self, tables: Sequence[Table], tensor: np.ndarray) -> dict[str, Kind]:
        known: dict[Kind, int] = {}
        claims = np.concatenate(
            [
                np.array([known.setdefault(kind, len(known)) for kind in each.kinds], int)[each.kind_of]
                for each in tables
            ]
        )
        agreed = np.zeros(len(self.numbers), int)
        agreed[tensor] = claims
        for number in tensor[agreed[tensor] != claims][:1]:
            raise PullError(f"the slots disagree on the shape or dtype of {list(self.numbers)[number]}")
        return dict(zip(self.numbers, map(list(known).__getitem__, agreed.tolist()), strict=True))

    def _parts(self, tables: Sequence[Table]) -> np.ndarray:
        twins = np.concatenate([table.twins + start for table, start in zip(tables, self.table_starts, strict=False)])
        parts, kinds = np.arange(len(twins)), list(self.kinds.values())
        tensor, shape = self.boxes.tensor, self.boxes.shape
        for box in np.flatnonzero(twins != parts):
            if kinds[tensor[box]] == kinds[tensor[twins[box]]] and (shape[box] == shape[twins[box]]).all():
                parts[box] = twins[box]
        return parts

    def identity(self, name: str) -> bytes:
        """Equal for tied names."""
        own = slice(*self.starts[self.numbers[name] :][:2])
        return self.parts[own].tobytes() + self.boxes.offset[own].tobytes()
