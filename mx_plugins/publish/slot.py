"""A rank's slot as readers see it: registered memory, a manifest per buffer, and shard records."""

from collections import defaultdict
from collections.abc import Mapping

from mx_plugins.layout.box import Shape
from mx_plugins.layout.replicas import Share
from mx_plugins.protocol import manifest
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.control import Control
from mx_plugins.protocol.digest import content_digest, digests_wanted
from mx_plugins.protocol.rpc import Code, RpcError
from mx_plugins.protocol.timing import Deadline
from mx_plugins.publish.staging import Staging
from mx_plugins.transport.memory import memory_kind


class Slot:
    """Registers its memory once, so a buffer's manifest is the same for every version and readers keep their plans."""

    def __init__(
        self, share: Share, shapes: Mapping[str, Shape], staging: Staging, control: Control, host: str
    ) -> None:
        self.slot_id = str(share.slot_id)
        self.nbytes = sum(source.nbytes for source in staging.sources)
        self._aliases, self._shapes, self._staging, self._control = share.aliases, shapes, staging, control
        from mx_plugins.transport.nixl import Agent  # Late, so that a disabled publisher never loads NIXL.

        self._agent = Agent(host, serving=True)
        self._digests = digests_wanted()
        self._agent.register(staging.served)
        self._metadata = self._agent.metadata()
        self.transport = self._agent.description
        self._manifests: dict[int, pb.ManifestReply] = {}
        self._versions: dict[int, str] = {}
        """The version whose shard record points at each buffer."""

    def open(self, endpoint: str) -> None:
        """Write the manifests, which will be served at `endpoint`."""
        self._endpoint = endpoint
        self._manifests = {buffer: self._describe(buffer) for buffer in range(len(self._staging.arenas))}

    def _describe(self, buffer: int, *, digests: bool = False) -> pb.ManifestReply:
        device, arena = self._staging.device, self._staging.arenas[buffer]
        shards, dtypes = defaultdict(list), {}
        for source, values in self._staging.boxes(buffer):
            dtypes[source.name] = source.dtype
            shards[source.name].append(
                manifest.Shard(
                    self._agent.name,
                    device.index or 0,
                    values.data_ptr(),
                    *source.box,
                    content_digest(values) if digests else None,
                )
            )
        owners = {name: name for name in shards} | self._aliases
        self._tensor_count = len(owners)
        tensors = [
            manifest.Tensor(name, str(dtypes[owner]), dtypes[owner].itemsize, self._shapes[owner], shards[owner])
            for name, owner in owners.items()
        ]
        data = manifest.encode(
            manifest.Manifest(
                schema="mx.reshard.shard_table.v1",
                agent_name=self._agent.name,
                metadata_endpoint=self._endpoint,
                agent_metadata=self._metadata,
                tensors=tensors,
                memory=memory_kind(device),
                arena=(arena.data_ptr(), arena.data_ptr() + len(arena)),
            )
        )
        return pb.ManifestReply(manifest=data, manifest_digest=manifest.digest(data))

    def GetWeightVersionShardManifest(self, request: pb.ManifestRequest) -> pb.ManifestReply:
        for buffer, version_id in list(self._versions.items()):
            if (version_id, self.slot_id) == (request.version_id, request.source_slot_id):
                return self._manifests[buffer]
        raise RpcError(Code.NOT_FOUND, f"this rank does not serve that slot of {request.version_id!r}")

    def vacate(self, buffer: int) -> None:
        """Delete the shard record of the version that rank 0 has freed this buffer from."""
        if version_id := self._versions.pop(buffer, None):
            self._control.delete_shard(version_id, self.slot_id, self._control.worker_id)

    def offer(self, version_id: str, buffer: int) -> bool:
        """Record that the buffer holds this slot of a version. Returns whether that made the version READY."""
        if self._digests:
            self._manifests[buffer] = self._describe(buffer, digests=True)
        self._versions[buffer] = version_id
        shard = pb.Shard(
            version_id=version_id,
            source_slot_id=self.slot_id,
            worker_id=self._control.worker_id,
            tensor_count=self._tensor_count,
            total_bytes=self.nbytes,
            manifest_digest=self._manifests[buffer].manifest_digest,
            manifest_endpoint=self._endpoint,
        )
        return self._control.create_shard(shard)

    def withdraw(self, deadline: Deadline) -> bool:
        """Retire this rank's versions and wait for their leases to end. Returns whether no reader is left."""
        try:
            for version_id in self._versions.values():
                self._control.retire(version_id, 1.0)
            for _ in deadline.attempts():
                self._versions = {
                    buffer: version_id
                    for buffer, version_id in self._versions.items()
                    if self._control.delete_shard(version_id, self.slot_id, self._control.worker_id, 1.0) is False
                }
                if not self._versions:
                    break
        except RpcError:
            pass
        return not self._versions

    def close(self) -> None:
        self._agent.close()
        del self._staging
