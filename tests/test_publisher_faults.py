"""Interrupts, forks, crowds and failures on single ranks: the publisher stays usable, and its ranks in step."""

import gc
import multiprocessing
import random
import resource
import signal
import socket
import threading
import time
import weakref
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed as dist
from support import Job, control, leased, publisher, until

from mx_plugins import ControlServer, LayoutError, MxError, PublishError, Subscriber, WaitTimeout
from mx_plugins.checkpoint.binding import bind_plain
from mx_plugins.protocol import run_pb2, runs
from mx_plugins.protocol.rpc import RUN, SLOT, Client, RpcError
from mx_plugins.publish import staging as staging_module
from mx_plugins.publish.blame import by_rank
from mx_plugins.testing.actors import Actor, Reader
from mx_plugins.testing.launch import free_port
from mx_plugins.transport.memory import Copies


def interrupt(*_):
    raise KeyboardInterrupt


def interrupted_at_random(url, staging):
    state, rng, hits = {"w": torch.zeros(200_000)}, random.Random(0), 0
    signal.signal(signal.SIGALRM, interrupt)
    with publisher(url, staging=staging, timeout=20) as trainer, Subscriber("m", url) as reader:
        trainer.bind(state)
        for step in range(0, 120, 2):
            state["w"].fill_(step)
            publication = None
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 2e-3))
                publication = trainer.publish(step)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                hits += 1
            if publication:
                publication.release()
            state["w"].fill_(step + 1)
            publication = trainer.publish(step + 1)
            assert reader.pull(min_step=step + 1).tensors["w"].unique().tolist() == [step + 1]
            publication.release()
        started = time.monotonic()
    return hits, time.monotonic() - started


@pytest.mark.parametrize("staging", ["device", "in_place"])
def test_a_caught_interrupt_leaves_publish_and_close_usable(launcher, url, staging):
    ((hits, closing_seconds),) = launcher.run(1, interrupted_at_random, url, staging)
    assert hits > 5 and closing_seconds < 10


def one_rank_fails_on_policy(url, fault):
    dist.init_process_group("gloo")
    rank, outcomes = dist.get_rank(), []
    state = {f"w{rank}": torch.zeros(4)}
    with publisher(url, max_lag_steps=0, timeout=20) as trainer:
        trainer.bind(state)
        for step in range(8):
            state[f"w{rank}"].fill_(step)
            with ExitStack() as stack:
                if (failing := (step, rank) in ((1, 1), (4, 0), (5, 1), (5, 2))) and fault != "argument":
                    error = KeyboardInterrupt if fault == "interrupt" else LayoutError(f"broken on {rank}")
                    stack.enter_context(patch.object(Copies, "run", side_effect=error))
                try:
                    outcomes.append(trainer.publish("x" if failing and fault == "argument" else step).step)
                except (KeyboardInterrupt, MxError) as error:
                    outcomes.append(str(error))
    return outcomes


@pytest.mark.parametrize("fault", ["error", "interrupt", "argument"])
def test_a_failure_on_some_ranks_leaves_all_in_step_and_names_each(launcher, url, fault):
    job = launcher.start(3, one_rank_fails_on_policy, url, fault)
    with Subscriber("m", url) as reader:
        versions = {each.step: each.tensors for each in reader.follow(until_end=True, timeout=60)}
    assert {step: {tensor[0].item() for tensor in each.values()} for step, each in versions.items()} == {
        step: {step} for step in (0, 2, 3, 6, 7)
    }
    outcomes = job.result()
    assert [[each for each in own if isinstance(each, int)] for own in outcomes] == [[0, 2, 3, 6, 7]] * 3
    blamed = {
        "error": "rank 1: broken on 1; rank 2: broken on 2",
        "interrupt": "ranks 1, 2: the publish was interrupted",
        "argument": "ranks 1, 2: step='x' is not valid",
    }
    assert blamed[fault] in outcomes[0][5]


def test_live_weights_are_not_vouched_for_after_a_publish_that_raised(url):
    state = {"w": torch.ones(4)}
    with publisher(url, staging="in_place", max_lag_steps=0, timeout=1) as trainer, Subscriber("m", url) as reader:
        trainer.bind(state)
        for step in (1, 2):
            with pytest.raises(WaitTimeout, match="to install step"):
                trainer.publish(step)
            state["w"][0] = 9
            with pytest.raises(MxError):
                reader.pull(timeout=0.3)


def interrupted_while_waiting(url, staging):
    """Rank 1 is interrupted as it waits for rank 0's decision or, under `in_place`, for a reader."""
    dist.init_process_group("gloo")
    rank, gathers = dist.get_rank(), []
    state = {f"w{rank}": torch.ones(4)}
    signal.signal(signal.SIGALRM, interrupt)

    def derive(_):
        dist.all_reduce(count := torch.ones(1))
        gathers.append(count.item())
        return ()

    with publisher(url, staging=staging, max_lag_steps=0, timeout=20) as trainer:
        binding = bind_plain(state, trainer.config, (), ())
        trainer.attach(lambda: replace(binding, derive=derive, collectives=("counting",)))
        if rank:
            signal.setitimer(signal.ITIMER_REAL, 1)
            expected = pytest.raises(KeyboardInterrupt)
        elif staging == "device":
            time.sleep(2)
            expected = nullcontext()
        else:
            expected = pytest.raises(PublishError, match="could not be published")
        with expected:
            trainer.publish(1)
    return gathers


def test_an_interrupt_skips_none_of_the_engines_collectives(launcher, url):
    job = launcher.start(2, interrupted_while_waiting, url, "device")
    with Subscriber("m", url) as reader:
        assert [weights.step for weights in reader.follow(until_end=True, timeout=60)] == [1]
    assert job.result() == [[2], [2]]


def test_an_interrupted_rank_gives_up_its_live_weights_at_once(launcher, url):
    assert launcher.run(2, interrupted_while_waiting, url, "in_place") == [[2], [2]]


def several_ranks_fail(url, buffers):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    with pytest.raises(LayoutError) as at_bind:
        publisher(url).bind({f"w{rank}": torch.ones(2, device="meta" if rank else "cpu")})
    state = {f"w{rank}": torch.ones(2)}
    with publisher(url, buffers=buffers) as trainer:
        trainer.bind(state)
        trainer.publish(0).wait()
        state[f"w{rank}"].fill_(1 if rank == 1 else torch.nan)
        with pytest.raises(PublishError) as at_publish:
            trainer.publish(1).wait()
    return str(at_bind.value), str(at_publish.value)


@pytest.mark.parametrize("buffers", [1, 2])
def test_an_error_carries_every_failing_rank(launcher, url, buffers):
    for at_bind, at_publish in launcher.run(3, several_ranks_fail, url, buffers):
        assert at_bind.startswith("on rank 1: w1 is a meta") and "; rank 2: w2 is a meta" in at_bind
        assert at_publish.endswith("rank 0: NaN or Inf in w0; rank 2: NaN or Inf in w2")


def test_thousands_of_failing_ranks_fit_in_one_message():
    messages = {rank: "out of memory" for rank in range(2048) if rank != 7} | {7: "NaN"}
    assert by_rank(messages) == "ranks 0-6, 8-2047: out of memory; rank 7: NaN"
    assert by_rank({rank: str(rank) for rank in range(2048)}).endswith("rank 7: 7; ranks 8-2047: other errors")


def test_an_aborted_publisher_keeps_its_memory_only_while_a_lease_lives(url, monkeypatch):
    arenas, allocate = [], staging_module.allocate

    def noting(*args, **options):
        arena = allocate(*args, **options)
        arenas.append(weakref.ref(arena))
        return arena

    monkeypatch.setattr(staging_module, "allocate", noting)
    trainer = publisher(url)
    trainer.bind({"w": torch.ones(4)})
    (publication := trainer.publish(1)).wait()
    gc.disable()  # A training loop may go a long time without a collection.
    try:
        with leased(url, publication.version_id):
            trainer.abort()
            time.sleep(0.3)
            assert arenas[0]() is not None
        until(lambda: [arena() for arena in arenas] == [None, None], 10)
    finally:
        gc.enable()


class ForkingTrainer(Actor):
    def __init__(self, url, port):
        super().__init__()
        self.server = ControlServer(port=port)
        self.trainer = publisher(url)
        self.trainer.bind({"w": torch.ones(4)})
        self.trainer.publish(1).wait()

    def fork(self):
        """A child that ends as Python does, and one that stays."""
        context = multiprocessing.get_context("fork")
        (brief := context.Process(target=self.trainer.close)).start()
        brief.join()
        (child := context.Process(target=time.sleep, args=[100])).start()
        return child.pid


def test_a_forked_child_neither_ends_a_live_run_nor_keeps_a_dead_one(url, spawn):
    port = free_port()
    trainer = spawn(ForkingTrainer, url, port)
    child = psutil.Process(trainer.fork())
    try:
        assert spawn(Reader, "m", url).apply(newest_step) == 1
        trainer.process.kill()
        with control(url) as client:
            until(lambda: runs.newest_run(client).closed)
            endpoint = runs.newest_run(client).endpoint
        with closing(Client(RUN, endpoint)) as dead, pytest.raises(RpcError, match="does not answer"):
            dead.call("Report", 5)
        ControlServer(port=port).close()
    finally:
        child.kill()


def newest_step(reader):
    return reader.subscriber.pull().step


def test_rank_0_serves_a_crowd_of_followers_without_more_threads(url, spawn):
    job = Job(spawn, url, 1)
    job.train(5)
    with control(url) as client:
        run = runs.newest_run(client)
    before = job.ranks[0].process.num_threads()
    with closing(Client(RUN, run.endpoint)) as rank_0:
        calls = [
            rank_0.start("Next", 60, run_id=run.run_id, reader=run_pb2.Reader(id=str(n)), min_step=6, wait_seconds=10)
            for n in range(500)
        ]
        until(lambda: len(rank_0.call("Status", 30, run_id=run.run_id).readers) == 500)
        assert job.ranks[0].process.num_threads() < before + 10
        job.train()
        assert {call.result().step for call in calls} == {6}


def readers_ports(trainer):
    parts = trainer.schedule.publisher._running.parts
    ports = [int(endpoint.rpartition(":")[2]) for endpoint in (parts.leadership.endpoint, parts.shards.endpoint)]
    return ports + [listener.port for listener in parts.shards._transport._listeners]


def limit_descriptors(trainer, spare):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + spare if spare else hard, hard))


def test_reading_recovers_after_the_trainer_ran_out_of_file_descriptors(url, spawn):
    job = Job(spawn, url, 1, timeout=4)
    job.train(3)
    ports = job.apply(readers_ports)
    job.apply(limit_descriptors, 8)
    with ExitStack() as crowd:
        for port in ports * 10:
            with suppress(OSError):
                crowd.enter_context(socket.create_connection(("127.0.0.1", port), 1))
        assert "file descriptors" in until(job.logged)[0]
    job.apply(limit_descriptors, None)
    reader = spawn(Reader, "m", url)
    reader.follow()
    reader.reach(3)  # Without another step.
    job.train()
    reader.reach(4)


def test_only_a_runs_own_ranks_may_change_its_versions(url):
    with publisher(url) as trainer, control(url) as client, Subscriber("m", url) as reader:
        trainer.bind({"w": torch.ones(4)})
        (publication := trainer.publish(1)).wait()
        run, (shard,) = runs.newest_run(client), client.shards(publication.version_id)
        for service, endpoint, methods in (
            (RUN, run.endpoint, ["Settle", "Outcome", "Release", "Pin", "Restarted"]),
            (SLOT, shard.manifest_endpoint, ["Staged", "Offer"]),
        ):
            for method in methods:
                with closing(Client(service, endpoint)) as peer, pytest.raises(RpcError, match="PERMISSION_DENIED"):
                    peer.call(method, 5, secret=run.run_id)
        assert reader.pull().version_id == publication.version_id


@pytest.mark.parametrize(
    ("wait", "message"),
    [
        ("publish", "Step 1 waits to be published: every buffer is busy, with a reader's lease on m/"),
        ("release", "Still waiting for a reader's lease on m/"),
        ("close", "Closing waits for a reader's lease on m/"),
    ],
)
def test_a_long_wait_says_whom_it_is_for(url, monkeypatch, caplog, wait, message):
    monkeypatch.setattr("mx_plugins.protocol.timing.PATIENCE", 0.8)
    monkeypatch.setattr("mx_plugins.publish.leader_link._POLL", 0.1)
    with publisher(url, buffers=1) as trainer:
        trainer.bind({"w": torch.ones(4)})
        (publication := trainer.publish(0)).wait()
        action = {"publish": lambda: trainer.publish(1), "release": publication.release, "close": trainer.close}[wait]
        with leased(url, publication.version_id):
            (thread := threading.Thread(target=action)).start()
            assert until(lambda: caplog.messages)[0].startswith(message)
        thread.join()
