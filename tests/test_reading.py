"""What a reader proves before it installs: whose bytes it has, and that the target can hold them."""

import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, control, publisher, until

from mx_plugins import ConfigError, LayoutError, PullError, Subscriber, VllmSync
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.rpc import CONTROL, Client, Server
from mx_plugins.protocol.server import RefitService
from mx_plugins.subscribe import casts
from mx_plugins.subscribe.targets import Slice
from mx_plugins.transport.nixl import Nixl


@pytest.fixture
def reader(url):
    with Subscriber("m", url, timeout=30) as reader:
        yield reader


@pytest.fixture
def publish(url):
    """Publishes a state dict as step 1."""
    with publisher(url) as trainer:

        def publish(state):
            trainer.bind(state)
            trainer.publish(1).wait()

        yield publish


class RolledBack(RefitService):
    """Once `past` is set, it answers readers about that version as it did then, like a Redis restored from a file."""

    past = None

    def GetWeightVersion(self, request):
        if self.past and request.uid == self.past[0].uid:
            return pb.VersionReply(version=self.past[0])
        return super().GetWeightVersion(request)

    def ListWeightVersionShards(self, request):
        return pb.ListShardsReply(shards=self.past[1]) if self.past else super().ListWeightVersionShards(request)

    def RegisterVersionLease(self, request):
        return pb.LeaseReply(lease=pb.Lease(lease_id="x")) if self.past else super().RegisterVersionLease(request)

    def DeleteVersionLease(self, request):
        return pb.DeleteReply(deleted=True) if self.past else super().DeleteVersionLease(request)


def test_a_control_plane_that_went_back_in_time_cannot_pass_off_newer_bytes():
    service = RolledBack()
    state = {"w": torch.ones(100)}
    with (
        closing(Server("127.0.0.1", 0, {CONTROL: service})) as server,
        publisher(server.address) as trainer,
        Subscriber("m", server.address) as reader,
        control(server.address) as client,
    ):
        trainer.bind(state)
        trainer.publish(1).wait()
        target = {"w": torch.zeros(100)}
        old = reader.pull(into=target).version_id
        past = (client.version(old), client.shards(old))
        for step in range(2, 6):
            state["w"].fill_(step)
            trainer.publish(step).wait()
        service.past = past
        with pytest.raises(PullError, match="does not vouch"):
            reader.pull(into=target, version_id=old)
        assert target["w"].unique().tolist() == [1]


@pytest.mark.parametrize("direct", [False, True])
def test_a_process_that_has_taken_over_a_ranks_port_and_memory_cannot_vouch(url, publish, reader, direct):
    publish({"w": torch.ones(100)})
    with control(url) as client:
        (shard,) = client.shards(reader.pull().version_id)
        shard.version_id, shard.worker_id = "of a dead trainer", client.worker_id
        client.create_version(shard.version_id, "key", [shard.source_slot_id])
        client.create_shard(shard)
    target = {"w": torch.zeros(100)}
    with pytest.raises(PullError, match="does not vouch") as error:
        reader.pull(into=target, version_id=shard.version_id, direct=direct)
    assert bool(target["w"].any()) == ("mixed" in str(error.value)) == direct


@pytest.mark.slow
def test_a_restarted_trainer_with_the_same_pid_is_not_taken_for_the_dead_one(url):
    own_pids = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if subprocess.run([*own_pids, "true"], capture_output=True).returncode:
        pytest.skip("needs root, to make a pid namespace")
    script = Path(__file__).with_name("reused_pid.py")
    done = subprocess.run([*own_pids, sys.executable, script, url], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-2:] == ["refused [1.0]", "2 [2.0]"]


def test_only_memory_that_the_reader_owns_stays_registered(publish, reader, monkeypatch):
    """The caller may free a tensor, and be given other pages at the same address."""
    publish({"w": torch.ones(1 << 16)})
    registered = []
    register = Nixl.register
    monkeypatch.setattr(Nixl, "register", lambda *args: registered.append(args[1][0].data_ptr()) or register(*args))
    target = {"w": torch.zeros(1 << 16)}
    for direct in (False, True) * 3:
        reader.pull(into=target, direct=direct)
    assert registered[1:] == [target["w"].data_ptr()] * 3 and reader.plans_made == 2


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        (torch.tensor([1.0, 1e5]), torch.float16),
        (torch.tensor([1.0, -1e5]).bfloat16(), torch.float16),
        (torch.tensor([1.0, torch.finfo(torch.float32).min]), torch.bfloat16),
    ],
)
def test_a_cast_that_would_overflow_changes_nothing(publish, reader, source, dtype, direct):
    publish({"before": torch.ones(1 << 16), "w": source, "after": torch.ones(1 << 16)})
    target = {"before": torch.zeros(1 << 16), "w": torch.zeros(2, dtype=dtype), "after": torch.zeros(1 << 16)}
    with pytest.raises(LayoutError, match=f"w has the value .* which a {dtype} tensor cannot hold"):
        reader.pull(into=target, direct=direct)
    assert not any(tensor.any() for tensor in target.values())
    target["w"] = torch.zeros(2, dtype=torch.float64)
    assert reader.pull(into=target, direct=direct).tensors["w"].tolist() == source.tolist()


def test_a_tied_name_that_overflows_keeps_its_twin_from_being_written_directly(publish, reader):
    publish(dict.fromkeys(["a", "b"], torch.tensor([1.0, 1e5])))
    target = {"a": torch.zeros(2), "b": torch.zeros(2, dtype=torch.float16)}
    with pytest.raises(LayoutError, match=r"b has the value 100000\.0"):
        reader.pull(into=target, direct=True)
    assert not target["a"].any()


INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def refused(values, dtype):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(casts, "CHUNK_ELEMENTS", 2)
        try:
            casts.CastCheck([casts.Cast("w", part, dtype) for part in reversed(values.split(3))]).run()
        except LayoutError:
            return True
    return False


@given(st.data(), st.sampled_from(INTEGERS), st.sampled_from([torch.bool, *INTEGERS, *FLOATS]))
def test_integers_are_refused_exactly_if_they_would_change(data, source, dtype):
    limits = torch.iinfo(source)
    numbers = data.draw(st.lists(st.integers(0, 2) | st.integers(limits.min, limits.max), min_size=1, max_size=9))
    values = torch.tensor(numbers, dtype=source)
    assert refused(values, dtype) == (values.to(dtype).tolist() != numbers)


@given(st.data(), st.sampled_from(FLOATS), st.sampled_from(FLOATS), st.booleans())
def test_floats_are_refused_exactly_if_they_would_turn_infinite(data, source, dtype, strided):
    edges = st.sampled_from([65504.0, 65519.0, -65520.0, 3.39e38, -3.4e38, -float("inf")])
    numbers = data.draw(st.lists(edges | st.floats(allow_nan=False), min_size=1, max_size=9))
    values = torch.tensor(numbers, dtype=torch.float64).to(source)
    if strided:
        values = torch.stack([values, torch.full_like(values, torch.finfo(source).max)], 1)[:, 0]
    assert refused(values, dtype) == (values.to(dtype).isinf().sum() > values.isinf().sum())


def test_integer_boolean_and_empty_tensors_come_back(publish, reader):
    state = {
        "w": torch.randn(3),
        "empty": torch.ones(0, 4),
        "also empty": torch.ones(0, dtype=torch.int32),
        "table": torch.tensor([[(1 << 60) + 1, -5]]),
        "mask": torch.tensor([True, False, True]),
    }
    publish(state)
    assert reader.describe() == {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in state.items()}
    assert reader.plans_made == 0
    assert_same(reader.pull().tensors, state)
    target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    with pytest.raises(LayoutError, match="table has the value 1152921504606846977"):
        reader.pull(into=target | {"table": torch.zeros(1, 2, dtype=torch.int32)})
    assert not target["w"].any()
    assert_same(reader.pull(into=target).tensors, state)


@pytest.mark.parametrize("direct", [False, True])
def test_slices_that_want_the_same_bytes_are_read_once(publish, reader, direct):
    weight = torch.randn(8, 6)
    publish({"w": weight})
    views = [torch.zeros(3, 6), torch.zeros(6, 3).t(), torch.zeros(3, 6)]
    weights = reader.pull(into=[Slice("w", (2, 0), view) for view in views], direct=direct)
    assert weights.bytes_read == 3 * 6 * 4 and all(torch.equal(view, weight[2:5]) for view in views)


def test_arguments_are_taken_as_people_type_them(url, publish):
    publish({"w": torch.ones(4)})
    with Subscriber(" m ", url, timeout="20", follower="no") as reader:
        assert reader.timeout == 20
        assert reader.pull(timeout="5", min_step=np.int64(1), direct="false").step == 1
        assert reader.prefetch(timeout="none", min_step="-3").install().step == 1
        assert next(reader.follow(timeout="None", until_end="yes")).step == 1
        for name, value in {"timeout": "soon", "min_step": 1.5, "direct": "maybe", "version_id": 3}.items():
            with pytest.raises(ConfigError, match=f"{name}="):
                reader.pull(**{name: value})
        with pytest.raises(ConfigError, match="timeout=-1"):
            reader.follow(timeout=-1)
    with VllmSync("m", "127.0.0.1:1", url, pause_mode="KEEP", timeout="5") as fleet:
        assert fleet.sync(min_step=np.int64(1)) == {"http://127.0.0.1:1": None}


def test_an_idle_follower_only_polls(url, publish, monkeypatch):
    publish({"w": torch.ones(4)})
    monkeypatch.setattr("mx_plugins.subscribe.run_client.LONG_POLL", 0.1)
    monkeypatch.setattr("mx_plugins.subscribe.run_client.HEARTBEAT", 0.2)
    calls = Counter()

    def counting(send):
        def call(client, method, *args, **fields):
            if threading.current_thread() in own_threads:
                calls[method] += 1
            return send(client, method, *args, **fields)

        return call

    others = set(threading.enumerate())
    with Subscriber("m", url, timeout=3) as reader:
        own_threads = set(threading.enumerate()) - others
        versions = reader.follow()
        next(versions)
        monkeypatch.setattr(Client, "call", counting(Client.call))
        monkeypatch.setattr(Client, "start", counting(Client.start))
        until(lambda: calls["Report"])  # A follower that is busy sends heartbeats.
        waiting = threading.Thread(target=list, args=[versions])
        waiting.start()
        until(lambda: calls["Next"])
        calls.clear()
        time.sleep(1.2)
        assert set(calls) == {"Next"}
    waiting.join()
