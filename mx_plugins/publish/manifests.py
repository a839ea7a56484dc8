"""Describing a rank's slot, as it lies in one of its buffers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from mx_plugins.config import PublishConfig
from mx_plugins.layout.box import Shape
from mx_plugins.layout.replicas import Share
from mx_plugins.protocol import manifest
from mx_plugins.protocol.digest import content_digest
from mx_plugins.publish.staging import Staging
from mx_plugins.transport.memory import memory_kind
from mx_plugins.transport.registry import spelling


class Agent(NamedTuple):
    """How readers reach this rank's memory."""

    name: str
    metadata: bytes


class Described(NamedTuple):
    """An encoded manifest, with what a shard record says of it."""

    data: bytes
    digest: str
    tensor_count: int


class ManifestWriter:
    """Unless it has content digests, a buffer's manifest is the same for every version, so readers keep their plans."""

    def __init__(self, share: Share, shapes: Mapping[str, Shape], staging: Staging, config: PublishConfig) -> None:
        self._share = share
        self._shapes = shapes
        self._staging = staging
        self._config = config

    def describe(self, buffer: int, agent: Agent, endpoint: str, *, digests: bool = False) -> Described:
        device = self._staging.device
        arena = self._staging.arenas[buffer]
        tensors = self._tensors(buffer, agent, digests)
        data = manifest.encode(
            manifest.Manifest(
                schema="mx.reshard.shard_table.v1",
                agent_name=agent.name,
                metadata_endpoint=endpoint,
                agent_metadata=agent.metadata,
                tensors=tensors,
                memory=memory_kind(device),
                arena=(arena.data_ptr(), arena.data_ptr() + len(arena)),
                transport=spelling(self._config.transport),
                live=self._config.staging == "in_place",
                deltas=self._config.deltas,
            )
        )
        return Described(data, manifest.digest(data), len(tensors))

    def listed_sources(self) -> list[int]:
        """For each box of a manifest, in its order, the index of the source that it describes."""
        indices = defaultdict(list)
        for index, source in enumerate(self._staging.sources):
            indices[source.name].append(index)
        return [index for owner in self._owners(indices).values() for index in indices[owner]]

    def _owners(self, names: Iterable[str]) -> dict[str, str]:
        """For each name of a manifest, the name whose boxes it has."""
        return {name: name for name in names} | self._share.aliases

    def _tensors(self, buffer: int, agent: Agent, digests: bool) -> list[manifest.Tensor]:
        device_id = self._staging.device.index or 0
        shards = defaultdict(list)
        dtypes = {}
        for source, values in self._staging.boxes(buffer):
            digest = content_digest(values) if digests else None
            shards[source.name].append(manifest.Shard(agent.name, device_id, values.data_ptr(), *source.box, digest))
            dtypes[source.name] = source.dtype
        tensors = [
            manifest.Tensor(name, str(dtypes[owner]), dtypes[owner].itemsize, self._shapes[owner], shards[owner])
            for name, owner in self._owners(shards).items()
        ]
        for name, (shape, dtype) in self._share.empties.items():
            tensors.append(manifest.Tensor(name, dtype, manifest.DTYPES[dtype].itemsize, shape, []))
        return tensors
