"""The embedded control plane: `RefitService` in memory, under the rules of the ModelExpress 0.7.0 server."""

import hashlib
import os
import re
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, Self

from google.protobuf.message import Message

from mx_plugins.errors import ConfigError
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.address import DEFAULT_PORT, is_local_only
from mx_plugins.protocol.auth import VARIABLE, Token
from mx_plugins.protocol.rpc import CONTROL, Code, RpcError, Server
from mx_plugins.protocol.runs import RECORD_PREFIX, Key

RETIRED_VERSIONS_KEPT = 1024
"""The real server remembers every version. This one forgets older retired ones once nobody leases them."""

_MESH_FIELDS = b"\x5a\x04none\x70\x01"
"""ModelExpress 0.8's `trainer_mesh_id` (field 11) and its generation (14), which 0.7 skips. They make a 0.8 reader ask
for that mesh, and so hear which release it needs."""


@dataclass
class _Entry:
    version: pb.Version
    request: pb.CreateVersionRequest
    slots: frozenset[str]
    covered: set[str] = field(default_factory=set)
    shards: dict[tuple[str, str], pb.Shard] = field(default_factory=dict)
    leases: dict[str, pb.Lease] = field(default_factory=dict)

    def live_leases(self) -> dict[str, pb.Lease]:
        self.leases = {key: lease for key, lease in self.leases.items() if lease.expires_at_unix_ms > _now()}
        return self.leases


def _now(plus_seconds: int = 0) -> int:
    return int(time.time() * 1000) + plus_seconds * 1000


def _check(condition: object, code: Code, message: str) -> None:
    if not condition:
        raise RpcError(code, message)


def _valid(condition: object, message: str) -> None:
    _check(condition, Code.INVALID_ARGUMENT, message)


def _allowed(condition: object, message: str) -> None:
    _check(condition, Code.FAILED_PRECONDITION, message)


def _filled(message: Message, *names: str) -> None:
    for name in names:
        _valid(str(getattr(message, name) or "").strip(), f"{name} must be set")


def _atomic(method: Callable[[Any, Any], Message]) -> Callable[[Any, Any], Message]:
    @wraps(method)
    def locked(self: "RefitService", request: Message) -> Message:
        with self.lock:
            return method(self, request)

    return locked


def _validate_creation(request: pb.CreateVersionRequest) -> None:
    _filled(request, "model_name", "idempotency_key", *["uid"] * request.HasField("uid"))
    payload, slots = request.payload_format, request.expected_source_slots
    _valid(payload in (pb.FULL_TENSOR, pb.XOR_DELTA, pb.FULL_HF_CHECKPOINT), "payload_format must be set")
    _valid(request.HasField("base_version_id") == (payload == pb.XOR_DELTA), "only XOR_DELTA has, and needs, a base")
    if request.HasField("object_storage"):
        storage = request.object_storage
        _valid(storage.storage_type == pb.S3, "object storage must be S3")
        _valid(re.fullmatch(r"s3://\s*[^/?#\s][^/?#]*/(?!/)\s*[^?#\s][^?#]*", storage.uri), "expected s3://bucket/key")
        _valid(not slots, "a version in S3 has no source slots")
        _valid(request.state in (pb.STAGING, pb.READY), "a version in S3 starts as STAGING or READY")
    else:
        _valid(payload != pb.FULL_HF_CHECKPOINT, "FULL_HF_CHECKPOINT needs object storage")
        _valid(request.state == pb.STAGING, "a sharded version starts as STAGING")
        _valid(slots and all(slot.strip() for slot in slots), "expected_source_slots must name at least one slot")
        _valid(len(set(slots)) == len(slots), "expected_source_slots repeats a slot")


class RefitService:
    """One method per call of the protocol."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._workers: dict[str, pb.Worker] = {}
        self._workers_at_last_sweep = 0
        self._entries: dict[str, _Entry] = {}
        self._by_key: dict[tuple[str, str], _Entry] = {}
        self._retired: deque[_Entry] = deque()
        self._forgotten: dict[str, tuple[int, str]] = {}
        """For each run: its highest forgotten number, and its model. Searches need its numbers to stay dense."""

    def _entry(self, uid: str) -> _Entry:
        _valid(uid.strip(), "the version id must be set")
        _check(uid in self._entries, Code.NOT_FOUND, f"there is no version {uid!r}")
        return self._entries[uid]

    def _worker(self, worker_id: str, entry: _Entry | None = None) -> pb.Worker:
        worker = self._workers.get(worker_id, pb.Worker())
        _allowed(worker.expires_at_unix_ms > _now(), "the worker is not registered, or its registration has expired")
        _allowed(entry is None or entry.version.model_name == worker.model_name, "the worker serves another model")
        return worker

    @_atomic
    def RegisterWorker(self, request: pb.RegisterWorkerRequest) -> pb.WorkerReply:
        worker = request.worker
        _filled(worker, "worker_id", "model_name")
        _valid(worker.role in (pb.TRAINER, pb.GENERATOR), "role must be set")
        _filled(request, "ttl_seconds")
        old = self._workers.get(worker.worker_id, pb.Worker())
        _check(
            old.expires_at_unix_ms <= _now() or (old.role, old.model_name) == (worker.role, worker.model_name),
            Code.ALREADY_EXISTS,
            "the worker id is registered with another role or model",
        )
        worker.expires_at_unix_ms = _now(request.ttl_seconds)
        self._workers[worker.worker_id] = worker
        if len(self._workers) > 2 * self._workers_at_last_sweep:
            self._workers = {key: each for key, each in self._workers.items() if each.expires_at_unix_ms > _now()}
            self._workers_at_last_sweep = len(self._workers)
        return pb.WorkerReply(worker=worker)

    @_atomic
    def CreateWeightVersion(self, request: pb.CreateVersionRequest) -> pb.VersionReply:
        _validate_creation(request)
        if request.payload_format == pb.XOR_DELTA:
            _check(request.base_version_id in self._entries, Code.NOT_FOUND, "the base version does not exist")
            base = self._entries[request.base_version_id].version
            _allowed((base.model_name, base.state) == (request.model_name, pb.READY), "the base is not READY")
        uid, key = request.uid, (request.model_name, request.idempotency_key)
        request.ClearField("uid")
        if entry := self._by_key.get(key):
            same = entry.request == request and uid in ("", entry.version.uid)
            _check(same, Code.ALREADY_EXISTS, "the idempotency key belongs to a different version")
            return pb.VersionReply(version=entry.version)
        _check(uid not in self._entries, Code.ALREADY_EXISTS, f"the version {uid!r} exists")
        fields: dict[str, Any] = {descriptor.name: value for descriptor, value in request.ListFields()}
        version = pb.Version(uid=uid or uuid.uuid4().hex, created_at_unix_ms=_now(), **fields)
        entry = _Entry(version, request, frozenset(request.expected_source_slots))
        self._entries[version.uid] = self._by_key[key] = entry
        return pb.VersionReply(version=version)

    @_atomic
    def GetWeightVersion(self, request: pb.VersionRequest) -> pb.VersionReply:
        run, _, number = request.uid.rpartition("/")
        highest, model_name = self._forgotten.get(run, (0, ""))
        if request.uid not in self._entries and re.fullmatch(r"[0-9]{1,18}", number) and 0 < int(number) <= highest:
            stub = pb.Version(uid=request.uid, model_name=model_name, payload_format=pb.FULL_TENSOR, state=pb.RELEASING)
            return pb.VersionReply(version=stub)
        reply = pb.VersionReply(version=self._entry(request.uid).version)
        if Key.of(reply.version):
            reply.version.MergeFromString(_MESH_FIELDS)
        return reply

    @_atomic
    def UpdateWeightVersionState(self, request: pb.UpdateStateRequest) -> pb.VersionReply:
        _valid(request.state in (pb.STAGING, pb.READY, pb.RELEASING), "state must be set")
        entry = self._entry(request.uid)
        version = entry.version
        if request.state == pb.RELEASING:
            self._retire(entry)
        elif request.state != version.state:
            _allowed(version.state == pb.STAGING and version.HasField("object_storage"), "no such transition")
            version.state = pb.READY
        return pb.VersionReply(version=version)

    @_atomic
    def DeleteWeightVersion(self, request: pb.VersionRequest) -> pb.VersionReply:
        entry = self._entry(request.uid)
        self._retire(entry)
        return pb.VersionReply(version=entry.version)

    def _retire(self, entry: _Entry) -> None:
        # Run records are searched by their dense numbers, so none may be forgotten.
        if entry.version.state != pb.RELEASING and not entry.version.uid.startswith(RECORD_PREFIX):
            self._retired.append(entry)
        entry.version.state = pb.RELEASING
        for _ in range(len(self._retired) - RETIRED_VERSIONS_KEPT):
            old = self._retired.popleft()
            if old.live_leases():
                self._retired.append(old)
            else:
                self._forget(old.version)

    def _forget(self, version: pb.Version) -> None:
        del self._entries[version.uid], self._by_key[version.model_name, version.idempotency_key]
        if key := Key.of(version):
            run = version.uid.rpartition("/")[0]
            self._forgotten[run] = max(self._forgotten.get(run, (0, "")), (key.number, version.model_name))

    @_atomic
    def CreateWeightVersionShard(self, request: pb.CreateShardRequest) -> pb.CreateShardReply:
        shard = request.shard
        _filled(shard, "source_slot_id", "worker_id", "manifest_digest", "manifest_endpoint")
        entry = self._entry(shard.version_id)
        self._worker(shard.worker_id, entry)
        _allowed(entry.version.state != pb.RELEASING and entry.slots, "the version takes no shards")
        _valid(shard.source_slot_id in entry.slots, "the version has no such slot")
        stored = entry.shards.setdefault((shard.source_slot_id, shard.worker_id), shard)
        _check(stored == shard, Code.ALREADY_EXISTS, "the worker has published a different shard in this slot")
        entry.covered.add(shard.source_slot_id)
        if len(entry.covered) == len(entry.slots):
            entry.version.state = pb.READY
        return pb.CreateShardReply(shard=shard, version=entry.version)

    @_atomic
    def ListWeightVersionShards(self, request: pb.ListShardsRequest) -> pb.ListShardsReply:
        shards = self._entry(request.version_id).shards
        return pb.ListShardsReply(shards=[shards[key] for key in sorted(shards)])

    @_atomic
    def DeleteWeightVersionShard(self, request: pb.DeleteShardRequest) -> pb.DeleteReply:
        _filled(request, "source_slot_id", "worker_id")
        entry, key = self._entry(request.version_id), (request.source_slot_id, request.worker_id)
        _check(key in entry.shards, Code.NOT_FOUND, "there is no such shard")
        _allowed(entry.version.state == pb.RELEASING, "the version is not RELEASING")
        self._worker(request.worker_id)
        _allowed(not entry.live_leases(), "the version is leased")
        del entry.shards[key]
        return pb.DeleteReply(deleted=True)

    @_atomic
    def RegisterVersionLease(self, request: pb.LeaseRequest) -> pb.LeaseReply:
        _filled(request, "worker_id", "ttl_seconds")
        entry = self._entry(request.version_id)
        _allowed(self._worker(request.worker_id, entry).role == pb.GENERATOR, "only generators take leases")
        lease_id = hashlib.sha256(request.worker_id.encode()).hexdigest()[:16]
        _allowed(entry.version.state == pb.READY or lease_id in entry.live_leases(), "the version is not READY")
        lease = entry.live_leases()[lease_id] = pb.Lease(
            lease_id=lease_id,
            version_id=request.version_id,
            worker_id=request.worker_id,
            expires_at_unix_ms=_now(request.ttl_seconds),
        )
        return pb.LeaseReply(lease=lease)

    @_atomic
    def DeleteVersionLease(self, request: pb.DeleteLeaseRequest) -> pb.DeleteReply:
        _filled(request, "version_id", "lease_id", "worker_id")
        leases = self._entries[request.version_id].live_leases() if request.version_id in self._entries else {}
        if request.lease_id not in leases:
            return pb.DeleteReply(deleted=False)
        _allowed(leases[request.lease_id].worker_id == request.worker_id, "the lease is another worker's")
        del leases[request.lease_id]
        return pb.DeleteReply(deleted=True)


class ControlServer(Server):
    """A control plane in this process, listening at `.address`. Port 0 picks a free one.

    Callers must send the token in `token_file`, by default the one that clients here would send. Off loopback there
    must be one, unless `no_auth` is set.
    """

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = DEFAULT_PORT,
        *,
        token_file: str | os.PathLike[str] | None = None,
        no_auth: bool = False,
    ) -> None:
        if token_file and no_auth:
            raise ConfigError("give a token file or --no-auth, not both")
        token = None if no_auth else Token(token_file)
        self.has_token = bool(token and token.header())
        if token_file and not self.has_token:
            raise ConfigError("the token file is missing or empty; give the path of a file that holds the token")
        if not (self.has_token or no_auth or is_local_only(host)):
            raise ConfigError(
                f"anyone who can reach {host or 'this host'} could read the weights. Put a secret in a file and name "
                f"it with --token-file or {VARIABLE}, or accept that with --no-auth"
            )
        super().__init__(host, port, {CONTROL: RefitService()}, token if self.has_token else None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
