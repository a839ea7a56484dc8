"""A rank's slot as readers see it: registered memory, a manifest per buffer, and shard records."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

from mx_plugins.config import PublishConfig
from mx_plugins.errors import PublishError
from mx_plugins.layout.box import Shape
from mx_plugins.layout.replicas import Share
from mx_plugins.protocol import manifest, run_pb2
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.control import Control
from mx_plugins.protocol.digest import content_digest, digests_wanted
from mx_plugins.protocol.rpc import Code, RpcError
from mx_plugins.protocol.timing import Deadline
from mx_plugins.publish.staging import Staging
from mx_plugins.transport.memory import memory_kind
from mx_plugins.transport.registry import find_transport, spelling


class Slot:
    """Registers its memory once, so a buffer's manifest is the same for every version and readers keep their plans."""

    def __init__(
        self,
        share: Share,
        shapes: Mapping[str, Shape],
        staging: Staging,
        control: Control,
        host: str,
        config: PublishConfig,
    ) -> None:
        self.slot_id = str(share.slot_id)
        self.nbytes = sum(source.nbytes for source in staging.sources)
        self._aliases, self._shapes, self._staging, self._control = share.aliases, shapes, staging, control
        self._config, self._digests = config, digests_wanted()
        self.transport = find_transport(config.transport)(host)
        self._name, self._metadata = self.transport.serve(staging.served)
        self._lock, self._withdrawn = threading.Lock(), False
        self._manifests: dict[int, pb.ManifestReply] = {}
        self._versions: dict[int, str] = {}
        """The version whose shard record points at each buffer."""
        self._replaced: str | None = None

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
                    self._name,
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
                agent_name=self._name,
                metadata_endpoint=self._endpoint,
                agent_metadata=self._metadata,
                tensors=tensors,
                memory=memory_kind(device),
                arena=(arena.data_ptr(), arena.data_ptr() + len(arena)),
                transport=spelling(self._config.transport),
                live=self._config.staging == "in_place",
            )
        )
        return pb.ManifestReply(manifest=data, manifest_digest=manifest.digest(data))

    def GetWeightVersionShardManifest(self, request: pb.ManifestRequest) -> pb.ManifestReply:
        for buffer, version_id in list(self._versions.items()):
            if (version_id, self.slot_id) == (request.version_id, request.source_slot_id):
                return self._manifests[buffer]
        raise RpcError(Code.NOT_FOUND, f"this rank does not serve that slot of {request.version_id!r}")

    def Serves(self, request: run_pb2.ServesRequest) -> run_pb2.ServesReply:
        if request.version_id not in list(self._versions.values()):
            raise RpcError(Code.NOT_FOUND, f"this rank does not serve {request.version_id!r}")
        return run_pb2.ServesReply()

    def tidy(self) -> None:
        """Delete the shard record that the last offer replaced. Nobody waits for this, so it comes last."""
        version_id, self._replaced = self._replaced, None
        if version_id:
            with suppress(RpcError):
                self._control.delete_shard(version_id, self.slot_id, self._control.worker_id)

    def offer(self, version_id: str, buffer: int) -> bool:
        """Record that the buffer holds this slot of a version. Returns whether that made the version READY."""
        if self._digests:
            self._manifests[buffer] = self._describe(buffer, digests=True)
        with self._lock:
            if self._withdrawn:
                raise PublishError("this rank has stopped publishing")
            self._replaced, self._versions[buffer] = self._versions.get(buffer), version_id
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
        with self._lock:
            self._withdrawn, leased = True, list(self._versions.values())
        control = self._control
        with suppress(RpcError):
            for uid in leased:
                control.retire(uid, 1.0)
            for _ in deadline.attempts():
                leased = [
                    uid for uid in leased if control.delete_shard(uid, self.slot_id, control.worker_id, 1.0) is False
                ]
                if not leased:
                    break
        return not leased

    def close(self) -> None:
        self.transport.close()
        del self._staging
