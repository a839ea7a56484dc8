"""The last good version stays READY until its successor is, and a step waits for no server."""

import ctypes
import threading
import time
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
import torch
from support import assert_same, control, leased, manifests, publisher, ready_versions, until

from benchmarks.lifecycle import LateGpu, delaying, sampling
from mx_plugins import ControlServer, LayoutError, PublishError, Subscriber
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.control import Control
from mx_plugins.protocol.rpc import Call, Code, RpcError
from mx_plugins.publish.leader_link import LeaderLink
from mx_plugins.publish.staging import Staging
from mx_plugins.testing.launch import free_port


@pytest.fixture
def state():
    return {"w": torch.zeros(1000)}


def publish(trainer, state, step, **options):
    state["w"].fill_(step)
    publication = trainer.publish(step, **options)
    publication.wait()
    return publication


def newest(url):
    with Subscriber("m", url) as reader:
        weights = reader.pull(timeout=10)
    assert weights.tensors["w"].unique().tolist() == [weights.step]
    return weights.step


@pytest.mark.parametrize("slow_reader", [False, True])
@pytest.mark.parametrize("buffers", [1, 2])
@pytest.mark.parametrize("fault", ["nan", "overflow", "freed"])
def test_a_bad_step_leaves_the_last_good_version(url, state, buffers, slow_reader, fault):
    with publisher(url, buffers=buffers + slow_reader, dtype="float16") as trainer, ExitStack() as stack:
        trainer.bind(state)
        first = publish(trainer, state, 0)
        if slow_reader:
            stack.enter_context(leased(url, first.version_id))
        good = publish(trainer, state, 1)
        state["w"][-1] = {"nan": torch.nan, "overflow": 1e5, "freed": 0}[fault]
        if fault == "freed":
            state["w"].untyped_storage().resize_(0)
        for step in (2, 3, 4):
            with pytest.raises(LayoutError if fault == "freed" else PublishError):
                trainer.publish(step).wait()
            with control(url) as client:
                assert client.version(good.version_id).state == pb.READY
        assert newest(url) == 1
        state["w"].untyped_storage().resize_(4000)
        publish(trainer, state, 5)
        assert newest(url) == 5 and trainer.stats.failures == 3


def test_a_step_that_is_skipped_for_two_slow_readers_leaves_the_newest_readable(url, state):
    with publisher(url) as trainer, ExitStack() as stack:
        trainer.bind(state)
        for step in (0, 1):
            stack.enter_context(leased(url, publish(trainer, state, step).version_id))
        state["w"].fill_(2)
        for step in range(2, 12):
            assert trainer.publish(step, wait=False).version_id is None
            assert newest(url) == 1
        run_id = publish_after(stack, trainer, state, 12).split("/")[1]
        until(lambda: len(ready_versions(url, run_id)) == 1)


def publish_after(leases, trainer, state, step):
    leases.close()
    return publish(trainer, state, step).version_id


def test_a_follower_is_not_given_a_snapshot_again_under_its_new_id(url, state):
    with publisher(url, buffers=1) as trainer, Subscriber("m", url) as reader:
        trainer.bind(state)
        first = publish(trainer, state, 0)
        versions = reader.follow(timeout=20)
        assert next(versions).step == 0
        with leased(url, first.version_id):
            assert trainer.publish(1, wait=False).version_id is None
            with Subscriber("m", url) as other:
                assert other.pull().version_id != first.version_id
        threading.Timer(0.3, publish, [trainer, state, 2]).start()
        assert next(versions).step == 2
        versions.close()


def test_a_restarted_control_plane_gets_the_last_version_back_without_a_step(state):
    port = free_port()
    with ControlServer(port=port) as server:
        trainer = publisher(server.address, timeout=2)
        trainer.bind(state)
        publish(trainer, state, 7)
    state["w"].fill_(8)
    with ControlServer(port=port), trainer:
        assert newest(server.address) == 7


@pytest.mark.parametrize("buffers", [2, 3])
@pytest.mark.parametrize("late", [1, 3])
def test_copies_that_complete_steps_late_cost_no_step_and_leave_no_gap(url, state, late, buffers):
    gpu = LateGpu(0.4, late + 1)
    with publisher(url, buffers=buffers) as trainer, Subscriber("m", url) as reader:
        trainer.bind(state)
        run_id = publish(trainer, state, 0).version_id.split("/")[1]
        with patch.object(Staging, "mark_stream", lambda _: gpu.mark_stream()), sampling(url, run_id) as samples:
            for step in range(1, 8):
                gpu.enqueue_step()
                state["w"].fill_(step)
                publication = trainer.publish(step, wait=False)
                assert time.monotonic() < gpu.ends[-1], "the GPU ran out of work"
            publication.wait()
        assert (trainer.stats.skips, trainer.stats.failures) == (0, 0)
        assert len(samples) > 20 and all(samples)
        assert_same(reader.pull().tensors, state)


def test_a_stock_reader_keeps_its_addresses_while_bad_steps_displace_nothing(url, state):
    with publisher(url) as trainer, Subscriber("m", url) as reader:
        trainer.bind(state)
        publish(trainer, state, 0)
        seen = []
        for step in range(1, 11):
            publication = publish(trainer, state, step)
            seen += manifests(url, publication.version_id)  # By the call that a stock reader makes.
            state["w"].fill_(torch.nan)
            with pytest.raises(PublishError):
                trainer.publish(step).wait()
            weights = reader.pull()
            assert weights.version_id == publication.version_id and weights.tensors["w"].unique().tolist() == [step]
    assert seen == [seen[0]] * 10


def test_a_step_makes_no_control_call_and_versions_keep_coming_from_a_distant_plane(url, state):
    delay, callers, call = [0.0], set(), Control._call

    def noting(*args, **fields):
        callers.add(threading.current_thread().name)
        return call(*args, **fields)

    with delaying(url, delay) as distant, publisher(distant) as trainer:
        trainer.bind(state)
        publish(trainer, state, 0)
        delay[0], made, waited = 0.3, [], []
        with patch.object(Control, "_call", noting):
            for step in range(1, 21):
                time.sleep(0.2)
                state["w"].fill_(step)
                made += [step] * bool(trainer.publish(step, wait=False).version_id)
                waited.append(trainer.stats.blocked_seconds)
        assert len(made) >= 3 and trainer.stats.failures == 0 and newest(url) >= made[-2]
        assert max(waited) < delay[0]
        assert callers and not callers & {"MainThread", "mx-publish"}
        delay[0] = 0.0


def test_a_slow_reader_holds_nobody_back_when_the_control_plane_is_distant(url, state):
    with delaying(url, [0.02]) as distant, publisher(distant) as trainer, Subscriber("m", url) as reader:
        trainer.bind(state)
        first = publish(trainer, state, 0)
        with leased(url, first.version_id):
            for step in range(1, 30):
                last = publish(trainer, state, step, wait=False)
                time.sleep(0.1 if last.version_id is None else 0)
                assert reader.pull().tensors["w"].unique().tolist() == [reader.pull().step]
            assert trainer.stats.version > 6

            def is_refused(step):
                return publish(trainer, state, step, wait=False).version_id is None

            manifests(url, reader.pull().version_id)  # A stock reader has only its lease.
            with leased(url, (held := reader.pull()).version_id):
                assert all(time.sleep(0.05) or is_refused(step) for step in range(30, 35))
                assert newest(url) == held.step


@contextmanager
def failing_once(owner, name):
    real, failed = getattr(owner, name), []

    def call(*args, **options):
        if failed:
            return real(*args, **options)
        failed.append(True)
        raise RpcError(Code.UNAVAILABLE, "connection reset")

    with patch.object(owner, name, call):
        yield
        until(lambda: failed)


def test_a_move_whose_answer_is_lost_keeps_its_bytes_and_is_offered_again(url, state):
    with publisher(url) as trainer, ExitStack() as leases:
        trainer.bind(state)
        ((tensor,),) = (each["tensors"] for each in manifests(url, publish(trainer, state, 1).version_id))
        create_shard = Control.create_shard

        def then_a_stock_reader_comes(control, shard):
            create_shard(control, shard)
            Control.create_shard = create_shard
            leases.enter_context(leased(url, shard.version_id))
            raise RpcError(Code.UNAVAILABLE, "connection reset")

        state["w"].fill_(2)
        with patch.object(Control, "create_shard", then_a_stock_reader_comes):
            trainer.publish(2, wait=False).wait()
        assert newest(url) == 2
        for step in range(3, 8):
            publish(trainer, state, step, wait=False)
        assert ctypes.c_float.from_address(tensor["shards"][0]["addr"]).value == 2
        leases.close()


def test_a_rank_whose_failure_is_never_reported_does_not_stop_publishing(url, state):
    with publisher(url, timeout=20) as trainer:
        trainer.bind(state)
        publish(trainer, state, 0)
        with patch.object(LeaderLink, "failed"), failing_once(Control, "create_shard"):
            publish(trainer, state, 1, wait=False)
        assert newest(url) == 1


def test_the_last_good_version_outlasts_a_failed_call_to_a_rank(url, state):
    with publisher(url) as trainer:
        trainer.bind(state)
        first = publish(trainer, state, 1)
        for _ in range(2):
            with failing_once(Call, "result"):
                trainer._running.parts.link.restarted()
            until(lambda: len(ready_versions(url, first.version_id.split("/")[1])) == 1)
            assert newest(url) == 1
