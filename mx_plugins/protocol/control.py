"""One worker's view of the control plane."""

import os
import socket
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from mx_plugins.errors import ConfigError
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.rpc import CONTROL, MESH_CALL, MODELEXPRESS_RELEASE, Client, Code, RpcError
from mx_plugins.protocol.timing import RoundTrips

WORKER_TTL = 90
LEASE_TTL = 30
HEARTBEAT = 5.0
"""Seconds between renewals of registrations, leases and followers' reports."""
CALL_TIMEOUT = 10.0


class Control:
    """The calls that trainers and readers make, as a worker with a fresh id."""

    def __init__(self, address: str, model_name: str, role: pb.Role, label: str) -> None:
        self.address, self.model_name, self._role = address, model_name, role
        self.worker_id = f"{label}@{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
        self.round_trips = RoundTrips()
        self._client = Client(CONTROL, address)

    def close(self) -> None:
        self._client.close()

    def register(self, timeout: float = CALL_TIMEOUT, *, wait_for_peer: bool = False) -> None:
        worker = pb.Worker(worker_id=self.worker_id, role=self._role, model_name=self.model_name)
        self._call("RegisterWorker", timeout, wait_for_peer=wait_for_peer, worker=worker, ttl_seconds=WORKER_TTL)

    def create_version(self, uid: str, key: str, slots: Sequence[str], timeout: float = CALL_TIMEOUT) -> pb.Version:
        """Returns its record, which is an older one if the same request was made before."""
        reply = self._call(
            "CreateWeightVersion",
            timeout,
            uid=uid,
            model_name=self.model_name,
            idempotency_key=key,
            payload_format=pb.FULL_TENSOR,
            expected_source_slots=slots,
            state=pb.STAGING,
        )
        if not reply.version.expected_source_slots:
            self._check_release(timeout)
        return reply.version

    def version(self, uid: str, timeout: float = CALL_TIMEOUT) -> pb.Version | None:
        reply = self._unless_missing("GetWeightVersion", timeout, uid=uid)
        return reply.version if isinstance(reply, pb.VersionReply) else None

    def retire(self, uid: str, timeout: float = CALL_TIMEOUT) -> None:
        """Turn a version RELEASING: it takes no new lease, and those it has stay valid."""
        self._unless_missing("DeleteWeightVersion", timeout, uid=uid)

    def create_shard(self, shard: pb.Shard, timeout: float = CALL_TIMEOUT) -> bool:
        """Returns whether the version is now READY."""
        return bool(self._as_worker("CreateWeightVersionShard", timeout, shard=shard).version.state == pb.READY)

    def shards(self, uid: str, timeout: float = CALL_TIMEOUT) -> Sequence[pb.Shard]:
        reply = self._unless_missing("ListWeightVersionShards", timeout, version_id=uid)
        return reply.shards if isinstance(reply, pb.ListShardsReply) else ()

    def missing_slots(self, uid: str, slots: Mapping[str, int]) -> dict[str, int]:
        """Given a rank for each slot: those that the version lacks, in order of rank."""
        present = {shard.source_slot_id for shard in self.shards(uid)}
        return {slot: slots[slot] for slot in sorted(slots.keys() - present, key=slots.__getitem__)}

    def unusable(self, version: pb.Version) -> str | None:
        """Why this model's trainers and readers cannot use a version that someone else made."""
        if version.model_name != self.model_name:
            return f"{version.uid} is a version of {version.model_name!r}, not of {self.model_name!r}"
        if version.payload_format != pb.FULL_TENSOR or version.HasField("object_storage"):
            payload = pb.Payload.Name(version.payload_format) + " in object storage" * version.HasField(
                "object_storage"
            )
            return f"{version.uid} asks for the payload {payload}; only FULL_TENSOR in trainer memory is supported"
        return None

    def delete_shard(self, uid: str, slot_id: str, worker_id: str, timeout: float = CALL_TIMEOUT) -> bool | None:
        """True if deleted, which proves that the version has no lease; False if refused; None if there is none."""
        fields: dict[str, Any] = {"version_id": uid, "source_slot_id": slot_id, "worker_id": worker_id}
        try:
            return True if self._unless_missing("DeleteWeightVersionShard", timeout, **fields) else None
        except RpcError as error:
            if error.code is Code.FAILED_PRECONDITION:
                return False
            raise

    def lease(self, uid: str, timeout: float = CALL_TIMEOUT, seconds: int = LEASE_TTL) -> pb.Lease | None:
        """Take or renew this worker's lease. None if the version is gone, or not READY and not already leased."""
        fields: dict[str, Any] = {"version_id": uid, "worker_id": self.worker_id, "ttl_seconds": seconds}
        try:
            return self._as_worker("RegisterVersionLease", timeout, **fields).lease
        except RpcError as error:
            if error.code in (Code.NOT_FOUND, Code.FAILED_PRECONDITION):
                return None
            raise

    def release(self, lease: pb.Lease, timeout: float = CALL_TIMEOUT) -> bool:
        """Returns whether the lease was still alive."""
        fields: dict[str, Any] = {
            "version_id": lease.version_id,
            "lease_id": lease.lease_id,
            "worker_id": self.worker_id,
        }
        return bool(self._call("DeleteVersionLease", timeout, **fields).deleted)

    def _call(self, method: str, timeout: float, **fields: Any) -> Any:
        try:
            with self.round_trips.timing():
                return self._client.call(method, timeout, **fields)
        except RpcError as error:
            if error.code is Code.INVALID_ARGUMENT:
                self._check_release(timeout)
            raise

    def _check_release(self, timeout: float) -> None:
        """Call when the control plane has misunderstood a request."""
        if self._client.has_method(MESH_CALL, timeout):
            raise ConfigError(
                f"the control plane at {self.address} is a ModelExpress 0.8 server, whose protocol is another; "
                f"install the server of ModelExpress {MODELEXPRESS_RELEASE}, or run mx-plugins serve"
            )

    def _unless_missing(self, method: str, timeout: float, **fields: Any) -> object:
        try:
            return self._call(method, timeout, **fields)
        except RpcError as error:
            if error.code is Code.NOT_FOUND:
                return None
            raise

    def _as_worker(self, method: str, timeout: float, **fields: Any) -> Any:
        """Make a call that needs a live registration, renewing it if the call is refused."""
        try:
            return self._call(method, timeout, **fields)
        except RpcError as error:
            if error.code is not Code.FAILED_PRECONDITION:
                raise
        self.register(timeout)
        return self._call(method, timeout, **fields)
