"""One suite for both control planes, spoken with the `modelexpress` wheel's own stubs."""

import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
from modelexpress_rl import refit_pb2 as theirs
from modelexpress_rl.refit_pb2_grpc import RefitServiceStub
from support import leased, publisher

from mx_plugins import Subscriber
from mx_plugins.protocol import refit_pb2 as ours
from mx_plugins.protocol import server
from mx_plugins.protocol.rpc import CONTROL, MANIFESTS

STAGING, READY, RELEASING, TRAINER, GENERATOR = 1, 2, 3, 1, 2
S3 = {"uri": "s3://bucket/key", "storage_type": 1}


class Plane:
    """Each call gives its reply, or the name of its error code. Names are made unique to the test."""

    def __init__(self, url, prefix=None):
        self.stub, self.prefix = RefitServiceStub(grpc.insecure_channel(url)), prefix or uuid.uuid4().hex

    def id(self, name):
        return self.prefix + name if name and name.strip() else name

    def call(self, method, **fields):
        try:
            return getattr(self.stub, method)(getattr(theirs, f"{method}Request")(**fields), timeout=10)
        except grpc.RpcError as error:
            return error.code().name

    def register(self, worker, role=TRAINER, model="m", ttl=60):
        worker = {"worker_id": self.id(worker), "role": role, "model_name": self.id(model)}
        return self.call("RegisterWorker", worker=worker, ttl_seconds=ttl)

    def create(self, uid="v", key=None, slots=("a", "b"), model="m", base=None, **fields):
        fields = {"payload_format": 1, "state": STAGING, "base_version_id": self.id(base)} | fields
        names = {"uid": self.id(uid), "model_name": self.id(model), "idempotency_key": uid if key is None else key}
        return self.call("CreateWeightVersion", expected_source_slots=slots, **names, **fields)

    def get(self, uid="v"):
        return self.call("GetWeightVersion", uid=self.id(uid))

    def update(self, state, uid="v"):
        return self.call("UpdateWeightVersionState", uid=self.id(uid), state=state)

    def retire(self, uid="v"):
        return self.call("DeleteWeightVersion", uid=self.id(uid))

    def _shard(self, slot, worker, uid):
        return {"version_id": self.id(uid), "source_slot_id": slot, "worker_id": self.id(worker)}

    def add(self, slot, worker="t", uid="v", digest="d"):
        shard = self._shard(slot, worker, uid) | {"manifest_digest": digest, "manifest_endpoint": "host:1"}
        return self.call("CreateWeightVersionShard", shard=shard)

    def remove(self, slot, worker="t", uid="v"):
        return self.call("DeleteWeightVersionShard", **self._shard(slot, worker, uid))

    def shards(self, uid="v"):
        return self.call("ListWeightVersionShards", version_id=self.id(uid))

    def lease(self, worker="g", uid="v", ttl=60):
        return self.call("RegisterVersionLease", version_id=self.id(uid), worker_id=self.id(worker), ttl_seconds=ttl)

    def release(self, lease_id, worker="g", uid="v"):
        return self.call("DeleteVersionLease", version_id=self.id(uid), lease_id=lease_id, worker_id=self.id(worker))


@pytest.fixture(params=["url", "real_url"])
def either_url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def plane(either_url):
    plane = Plane(either_url)
    plane.register("t"), plane.register("g", GENERATOR), plane.register("h", GENERATOR), plane.create()
    return plane


def test_states(plane):
    assert plane.update(READY) == plane.lease() == "FAILED_PRECONDITION"
    assert [plane.add(slot).version.state for slot in "bba"] == [STAGING, STAGING, READY]
    assert [shard.source_slot_id for shard in plane.shards().shards] == ["a", "b"]
    assert plane.update(READY).version.state == READY and plane.update(STAGING) == "FAILED_PRECONDITION"
    assert plane.retire().version.state == plane.retire().version.state == plane.get().version.state == RELEASING
    assert plane.update(READY) == plane.add("a") == "FAILED_PRECONDITION"
    assert plane.create("s3", slots=(), object_storage=S3).version.state == STAGING
    assert plane.update(READY, "s3").version.state == READY


def test_idempotency(plane):
    first = plane.get().version
    assert plane.create().version == plane.create(None, key="v").version == first
    assert plane.create(slots=("b", "a")) == plane.create("w", key="v") == plane.create(key="other") == "ALREADY_EXISTS"
    assert plane.create(None, key="fresh").version.uid not in ("", first.uid)
    assert plane.add("a").shard == plane.add("a").shard and plane.add("a", digest="other") == "ALREADY_EXISTS"
    assert plane.register("t", GENERATOR) == plane.register("t", model="other") == "ALREADY_EXISTS"


def test_leases_and_deletion_order(plane):
    plane.add("a"), plane.add("b")
    assert plane.lease("t") == plane.lease("stranger") == plane.remove("a") == "FAILED_PRECONDITION"
    lease_id = plane.lease().lease.lease_id
    plane.retire()
    assert plane.lease().lease.lease_id == lease_id
    assert plane.lease("h") == plane.remove("a") == plane.release(lease_id, "h") == "FAILED_PRECONDITION"
    assert [plane.release(lease_id).deleted for _ in range(2)] == [True, False]
    assert plane.lease() == "FAILED_PRECONDITION"
    assert plane.remove("a").deleted and plane.remove("a") == "NOT_FOUND"
    assert len(plane.shards().shards) == 1


def test_workers_and_leases_expire_but_versions_and_shards_do_not(plane):
    plane.register("brief", ttl=1), plane.add("a"), plane.add("b", "brief")
    lease = plane.lease(ttl=1).lease
    assert abs(lease.expires_at_unix_ms - 1000 * (time.time() + 1)) < 60_000
    plane.retire()
    time.sleep(1.1)
    assert plane.lease() == plane.remove("b", "brief") == "FAILED_PRECONDITION"
    assert not plane.release(lease.lease_id).deleted and len(plane.shards().shards) == 2
    assert plane.remove("a").deleted
    assert plane.register("brief", GENERATOR).worker.role == GENERATOR


def test_error_codes(plane):
    assert {plane.get("x"), plane.retire("x"), plane.shards("x"), plane.add("a", uid="x"), plane.lease(uid="x")} == {
        "NOT_FOUND"
    }
    assert {
        *(plane.get(" "), plane.register(""), plane.register("w", role=0), plane.register("w", ttl=0)),
        *(plane.add("c"), plane.add("a", digest=""), plane.lease(ttl=0), plane.update(0), plane.release("")),
        *(plane.create("w", slots=slots) for slots in ((), ("a", "a"), (" ",))),
        *(plane.create("w", payload_format=payload) for payload in (0, 2, 3)),
        *(
            plane.create("w", slots=(), object_storage=S3 | {"uri": uri})
            for uri in ("s3://b", "s3://b//k", "http://b/k")
        ),
        *(plane.create("w", state=READY), plane.create("w", base="v"), plane.create("w", object_storage=S3)),
    } == {"INVALID_ARGUMENT"}
    assert plane.create("w", payload_format=2, base="v") == "FAILED_PRECONDITION"


@pytest.mark.parametrize("seed", range(4))
def test_random_calls_get_the_same_answers_from_both(url, real_url, seed):
    prefix, pick = uuid.uuid4().hex, random.Random(seed).choice
    planes, leases = [Plane(url, prefix), Plane(real_url, prefix)], [{}, {}]
    for turn in range(500):
        uid, worker, reader, slot = f"v{turn // 40 + pick([0, 0, 1])}", pick("ttuug"), pick("gghht"), pick("aabbc")
        method, args = pick(
            [
                ("register", (worker, GENERATOR if worker == "g" else pick([1, 1, 2]), pick("mmmmn"))),
                ("register", (reader, GENERATOR)),
                ("create", (uid, pick([None, None, "key"]), pick([("a",), ("a", "b")]))),
                *[("add", (slot, worker, uid, pick("ddde"))), ("lease", (reader, uid))] * 3,
                ("remove", (slot, worker, uid)),
                ("release", (pick("gh"), reader, uid)),
                ("update", (pick([1, 2, 2, 3]), uid)),
                ("shards", (uid,)),
            ]
        )
        answers = []
        for plane, held in zip(planes, leases, strict=True):
            reply = getattr(plane, method)(
                *((held.get((args[0], uid), "none"), *args[1:]) if method == "release" else args)
            )
            if hasattr(reply, "lease"):
                held[reader, uid] = reply.lease.lease_id
            answers.append(
                [line for line in str(reply).splitlines() if "unix_ms" not in line and "lease_id" not in line]
            )
        assert answers[0] == answers[1], (turn, method, args)


def shape(message):
    def kind(field):
        values = field.enum_type and sorted(value.number for value in field.enum_type.values)
        return (
            field.name,
            field.type,
            field.is_repeated,
            field.has_presence,
            values,
            field.message_type and shape(field.message_type),
        )

    return {field.number: kind(field) for field in message.fields}


@pytest.mark.parametrize("service", [CONTROL, MANIFESTS], ids=lambda service: service.descriptor.name)
def test_our_messages_have_the_wheels_numbers_and_types(service):
    def methods(descriptor):
        return {method.name: (shape(method.input_type), shape(method.output_type)) for method in descriptor.methods}

    wheel = theirs.DESCRIPTOR.services_by_name[service.descriptor.name]
    assert (service.wire_name, methods(service.descriptor)) == (wheel.full_name, methods(wheel))
    for name, number in [*ours.State.items()[1:], *ours.Role.items()[1:], *ours.Payload.items()[1:]]:
        assert [getattr(theirs, full) for full in dir(theirs) if full.endswith(f"_{name}")] == [number]


def test_runs_are_found_and_leased_bytes_kept(either_url):
    name = f"org/model {uuid.uuid4().hex}"
    with Subscriber(name, either_url, timeout=20) as reader, ThreadPoolExecutor() as pool:
        for run in range(5):
            with publisher(either_url, model_name=name, buffers=1) as trainer:
                trainer.bind({"w": torch.full((3,), float(run))})
                trainer.publish(1)
                weights = reader.pull()
                assert weights.tensors["w"].tolist() == [run] * 3
                with leased(either_url, weights.version_id, name):
                    waiting = pool.submit(trainer.publish, 2)
                    with pytest.raises(TimeoutError):
                        waiting.result(0.1)
                waiting.result().wait()


def test_the_embedded_server_forgets_old_versions_unless_they_are_leased(url, monkeypatch):
    monkeypatch.setattr(server, "RETIRED_VERSIONS_KEPT", 2)
    plane = Plane(url)
    plane.register("t"), plane.register("g", GENERATOR), plane.create(slots=["a"]), plane.add("a"), plane.lease()
    for uid in "vwxyz":
        plane.create(uid), plane.retire(uid)
    assert plane.get("w") == "NOT_FOUND" and plane.get("v").version.state == plane.get("z").version.state == RELEASING
