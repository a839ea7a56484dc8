"""A version's tensors, merged from its slots' manifests and proved complete before anything is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from mx_plugins.errors import LayoutError, PullError
from mx_plugins.layout.box import Box, Shape, prove_coverage
from mx_plugins.protocol.manifest import DTYPES, Manifest, digest

MAX_VERSION_BYTES = 1 << 44


class Table:
    """One manifest, with its addresses kept apart from its layout: only they differ between buffers and replicas."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        shards = [(tensor, shard) for tensor in manifest.tensors for shard in tensor.shards]
        self.addresses = np.array([shard.addr for _, shard in shards], np.int64)
        self.devices = np.array([shard.device_id for _, shard in shards], np.int64)
        first: dict[object, int] = {}
        self.layout = [
            # Tied names share an address, and so the index of the first box at it.
            (tensor.name, tensor.dtype, tensor.full_shape, shard.shard_offset, shard.shape,
             first.setdefault((shard.device_id, shard.addr, shard.shape, tensor.dtype), index))
            for index, (tensor, shard) in enumerate(shards)
        ]  # fmt: skip
        self.layout_key = digest(msgspec.msgpack.encode(self.layout))
        self.address_key = manifest.agent_name, digest(self.addresses.tobytes() + self.devices.tobytes())


class Part(NamedTuple):
    """Where a box is: in which table, and at which of its addresses."""

    table: int
    address: int


@dataclass
class Entry:
    shape: Shape
    dtype: torch.dtype
    parts: dict[Box, Part]


def merge(tables: Sequence[Table]) -> dict[str, Entry]:
    catalog: dict[str, Entry] = {}
    for number, table in enumerate(tables):
        for tensor in table.manifest.tensors:
            kind = tensor.full_shape, DTYPES[tensor.dtype]
            entry = catalog.get(tensor.name) or catalog.setdefault(tensor.name, Entry(*kind, {}))
            if (entry.shape, entry.dtype) != kind:
                raise PullError(f"the slots disagree on the shape or dtype of {tensor.name}")
        for name, _, _, offset, size, index in table.layout:
            if 0 not in size:
                catalog[name].parts.setdefault(Box(offset, size), Part(number, index))
    if sum(prod(entry.shape) * entry.dtype.itemsize for entry in catalog.values()) > MAX_VERSION_BYTES:
        raise PullError(f"the manifests describe more than {MAX_VERSION_BYTES >> 40} TiB")
    catalog = {name: entry for name, entry in catalog.items() if 0 not in entry.shape}
    try:
        for name, entry in catalog.items():
            prove_coverage(name, entry.shape, list(entry.parts))
    except LayoutError as error:
        raise PullError(f"the version is not complete. {error}") from None
    return catalog
