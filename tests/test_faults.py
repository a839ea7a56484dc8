"""Real processes and real signals, against both control planes. The reader checks every byte of every pull."""

import re
import signal
import time
from concurrent.futures import wait
from unittest.mock import patch

import psutil
import pytest
import torch
from support import Job, control, ready_versions, until

from benchmarks.soak import soak
from mx_plugins import ConfigError, PullError, WaitTimeout
from mx_plugins.protocol import runs
from mx_plugins.protocol.control import Control
from mx_plugins.protocol.rpc import Code, RpcError
from mx_plugins.testing.actors import Reader
from mx_plugins.transport.memory import Copies

TCP = {"UCX_TLS": "tcp"}
"""Between processes of one host UCX would read a frozen rank's memory without its help."""


def frozen_in_a_read(reader, **options):
    pull = reader.start("pull", signal=(reader.process.pid, signal.SIGSTOP), **options)
    until(lambda: reader.process.status() == psutil.STATUS_STOPPED)
    return pull


def train_until_followed(job, reader):
    def followed():
        job.train(pause=0.05)
        return reader.at() >= job.at() - 1

    job.train(2)
    until(followed)


@pytest.mark.parametrize("staging", ["device", "host", "in_place"])
def test_readers_that_pull_flat_out_get_whole_versions(plane, spawn, staging):
    readers = [spawn(Reader, "m", plane.url) for _ in range(3)]
    for reader in readers:
        reader.follow()
    job = Job(spawn, plane.url, staging=staging, max_lag_steps=0 if staging == "in_place" else None)
    until(lambda: job.train(25) and all(reader.reach(None)[1] >= 25 for reader in readers))
    last = job.at()
    job.finish()
    assert len({reader.reach(last)[0] for reader in readers}) == 1


def test_slow_killed_and_frozen_readers_hold_back_nobody(plane, spawn):
    job = Job(spawn, plane.url, timeout=4)
    slow, killed, frozen, healthy = (spawn(Reader, "m", plane.url, 3) for _ in range(4))
    slow.follow(pause=60)
    healthy.follow()
    slow.reach(0)
    wait([killed.start("pull", signal=(killed.process.pid, signal.SIGKILL))])
    pull = frozen_in_a_read(frozen)
    pulls = healthy.reach(0)[1]
    assert max(job.train(70, pause=0.05)) < 2  # Longer than their leases.
    assert healthy.reach(None)[1] > pulls + 20
    frozen.process.resume()
    with pytest.raises(PullError, match=r"ran out during the read|did not finish sending"):
        pull.result()
    assert frozen.pull().step > 60


@pytest.mark.parametrize("restarted", ["trainer", "server", "server from a snapshot"])
def test_a_thawed_reader_gets_an_error_after_a_restart(plane, spawn, restarted):
    job, reader = Job(spawn, plane.url, 1, buffers=1, timeout=2), spawn(Reader, "m", plane.url, 3)
    reader.pull()
    if "snapshot" in restarted:
        plane.save()
    pull = frozen_in_a_read(reader, timeout=60)
    if restarted == "trainer":
        job.kill()
        Job(spawn, plane.url, 1, step=5).train()
    else:
        if "snapshot" in restarted:  # The version comes back READY, though its bytes are gone.
            until(lambda: job.train(pause=0.05) and job.stats()["mx/version"] > 1)
        plane.close()
        plane.start()
        until(lambda: job.train(pause=0.05) and job.stats()["mx/version"] > 1)
    reader.process.resume()
    with pytest.raises(PullError):
        pull.result()
    assert reader.at() == 0


@pytest.mark.parametrize("staging", ["device", "in_place"])
def test_on_policy_training_waits_for_a_frozen_reader_and_then_names_it(plane, spawn, staging):
    reader = spawn(Reader, "m", plane.url)
    job = Job(spawn, plane.url, staging=staging, max_lag_steps=0, timeout=2)
    reader.pull()
    calls = job.start("train")
    frozen_in_a_read(reader, min_step=1)
    for call in calls:
        with pytest.raises(WaitTimeout, match=r"waited 2 s for reader@\S+ to install step 1"):
            call.result()


def abort_and_overwrite(trainer):
    trainer.schedule.abort()
    trainer.state["w0"].fill_(7)


def test_live_weights_that_change_after_an_abort_are_not_installed(url, spawn):
    reader = spawn(Reader, "m", url)
    job = Job(spawn, url, 1, staging="in_place", max_lag_steps=0, timeout=1)
    reader.pull()
    calls = job.start("train")
    pull = frozen_in_a_read(reader, min_step=1)
    wait(calls)
    job.apply(abort_and_overwrite)
    reader.process.resume()  # Its lease is still alive.
    with pytest.raises(PullError, match="rank0@"):
        pull.result()


@pytest.mark.parametrize("replicas", ["split", "mirror"])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_losing_a_rank_during_a_read(plane, spawn, fault, replicas):
    job, reader = Job(spawn, plane.url, replicas=replicas, env=TCP), spawn(Reader, "m", plane.url, env=TCP)
    reader.pull()
    job.train()
    version_id = reader.pull(min_step=1).version_id
    with control(plane.url) as client:
        until(lambda: len(client.shards(version_id)) == 2)
    victim = reader.apply(chosen_rank, version_id) if replicas == "mirror" else 1
    job.train()
    with control(plane.url) as client:
        until(lambda: len(client.shards(version_id[:-1] + "3")) == 2)
    options, start = {"min_step": 2, "signal": (job.ranks[victim].process.pid, fault)}, time.monotonic()
    if replicas == "mirror":
        assert reader.pull(**options, timeout=6).step == 2
    else:
        with pytest.raises(PullError, match=r"could not read \S+ from rank1@"):
            reader.pull(**options, timeout=2)
    assert time.monotonic() - start < 12


def chosen_rank(reader, version_id):
    receiver = reader.subscriber._receiver
    first = receiver.peek(receiver.request(version_id=version_id, timeout=5), lambda session: session.shards[0])
    return int(first.worker_id[len("rank")])


def test_an_unreachable_control_plane_stops_every_rank_at_the_start(plane, spawn):
    plane.process.suspend()
    for rank in Job(spawn, plane.url, timeout=0.5).ranks:
        with pytest.raises(WaitTimeout, match=f"control plane at {plane.url}"):
            rank.made.result()


def checkpoint(trainer):
    start = time.monotonic()
    trainer.schedule.after_checkpoint(trainer.step)
    return time.monotonic() - start


@pytest.mark.parametrize("fault", ["dies", "hangs", "restarts"])
def test_training_outlasts_the_control_plane_and_following_resumes(plane, spawn, fault):
    job, reader = Job(spawn, plane.url, on_checkpoint=True, timeout=8), spawn(Reader, "m", plane.url)
    reader.follow()
    reader.reach(0)
    plane.process.suspend() if fault == "hangs" else plane.close()
    if fault != "restarts":
        seconds = job.train(200)
        assert sum(each > 0.2 for each in seconds) <= 3
        stats = job.stats()  # A version was created ahead, so the first step is staged before the fault shows.
        assert stats["mx/skips"] + stats["mx/version"] - 1 == 200 and stats["mx/skips"] >= 198
        assert job.apply(checkpoint) < 8 and job.stats()["mx/failures"] == stats["mx/failures"] + 1
        (warning,) = job.logged()
        assert re.match("Skipped publishing step [23]|Publishing failed", warning) and plane.url in warning
    plane.process.resume() if fault == "hangs" else plane.start()
    train_until_followed(job, reader)
    job.finish()
    assert ready_versions(plane.url, reader.reach(None)[0]) == []


def test_on_policy_weights_that_the_control_plane_lost_are_published_again(plane, spawn):
    reader = spawn(Reader, "m", plane.url)
    job = Job(spawn, plane.url, staging="in_place", max_lag_steps=0, timeout=12)
    run_id = reader.pull().run_id
    calls = job.start("train")
    until(lambda: ready_versions(plane.url, run_id) == [2])
    plane.close()
    plane.start()
    assert reader.pull(min_step=1).version_id.endswith("/3")
    assert all(call.result() for call in calls)


def fail_once(trainer, fault):
    owner, name, error = {
        "memory": (Copies, "run", torch.OutOfMemoryError("out of memory")),
        "rpc": (Control, "create_shard", RpcError(Code.UNAVAILABLE, "connection reset")),
    }[fault]

    def fail(*_):
        patcher.stop()
        raise error

    (patcher := patch.object(owner, name, fail)).start()


@pytest.mark.parametrize("fault", ["memory", "rpc", "nan"])
def test_one_ranks_failure_costs_that_version_only(plane, spawn, fault):
    job, reader = Job(spawn, plane.url), spawn(Reader, "m", plane.url)
    job.train()
    run_id = reader.pull(min_step=1).run_id
    for culprit, step in zip(job.ranks, (2, 4), strict=True):
        if fault != "nan":
            culprit.apply(fail_once, fault)
        calls = [rank.start("train", poisoned=fault == "nan" and rank is culprit) for rank in job.ranks]
        assert all(call.result() for call in calls)
        with pytest.raises(WaitTimeout):
            reader.pull(min_step=step, timeout=0.3)
        assert step + 1 not in ready_versions(plane.url, run_id)
        job.train()
        assert reader.pull(min_step=step).step == step + 1
    assert job.stats()["mx/failures"] >= 2


def kill_with_its_host(job):
    """So that nothing is left to tidy up."""
    for janitor in job.ranks[0].process.children():
        janitor.kill()
    job.kill()


def test_a_restarted_trainer_retires_the_dead_run_and_is_followed(plane, spawn):
    job, follower, holder = Job(spawn, plane.url, step=100), *(spawn(Reader, "m", plane.url) for _ in range(2))
    follower.follow()
    job.train(10, pause=0.02)
    frozen_in_a_read(holder)
    train_until_followed(job, follower)
    old = follower.reach(None)[0]
    until(lambda: len(ready_versions(plane.url, old)) == 2)
    kill_with_its_host(job)
    assert ready_versions(plane.url, old)
    Job(spawn, plane.url, 3, step=50).stats()
    assert follower.reach(50)[0] != old and ready_versions(plane.url, old) == []


def test_jobs_share_neither_a_name_nor_a_version(plane, spawn):
    first, other = Job(spawn, plane.url, 1, timeout=2), Job(spawn, plane.url, 1, step=500, model_name="m/1")
    first.stats()
    with pytest.raises(ConfigError, match="'m' is in use by a live job"):
        Job(spawn, plane.url, 1).stats()
    reader = spawn(Reader, "m", plane.url)
    reader.follow()
    reader.reach(0)
    assert other.stats() and spawn(Reader, "m/1", plane.url).pull().step == 500

    first.ranks[0].process.suspend()  # It looks dead, and so loses the name.
    second = Job(spawn, plane.url, 1, step=1000, timeout=2)
    run_id = reader.reach(1000)[0]
    first.ranks[0].process.resume()
    until(lambda: first.train(pause=0.1) and any("in use by a live job" in line for line in first.logged()))
    second.train()
    assert reader.reach(1001)[0] == run_id


@pytest.mark.parametrize("name", ["org/Model-1.5B", "../../x y", "模型 модель", "a:b {c} $(d) %s 'e\" -f"])
def test_any_name_works_and_a_killed_job_leaves_nothing_ready(plane, spawn, name):
    job = Job(spawn, plane.url, 1, model_name=name)
    run_id = spawn(Reader, name, plane.url).pull().run_id
    (janitor,) = job.ranks[0].process.children()
    job.ranks[0].process.terminate()
    with control(plane.url, name) as client:
        until(lambda: runs.newest_run(client).closed)
    assert ready_versions(plane.url, run_id, name) == []
    until(lambda: not janitor.is_running() or janitor.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.slow
@pytest.mark.parametrize("deltas", [False, True])
def test_a_short_soak(deltas):
    pulls, faults, kills, usages = soak(
        240 if deltas else 400, between_faults=40, seed=1, most_seconds=300, deltas=deltas
    )
    assert pulls > 100 and faults > 1 and kills > 0
    assert all(threads < 50 for _, (_, threads, _) in usages.values())
