"""`follow(checkpoints=True)`: what is kept, what waits for that, and how a missed checkpoint is named."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import patch

import pytest
from checkpoint_jobs import SavingJob, checkpoint_followers, enrol, seen, status
from support import Job, cli, manifests, publisher, ready_versions, until

from mx_plugins import ConfigError, ControlServer, Subscriber, WaitTimeout
from mx_plugins.subscribe.receiver import Receiver
from mx_plugins.testing.actors import holds, weights_at
from mx_plugins.testing.launch import free_port


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


@pytest.fixture
def start(url, stack, background):
    return lambda *args, **settings: stack.enter_context(SavingJob(url, *args, **settings))


def evaluator(stack, url, **options):
    """The generator of a follower for which checkpoints are kept from now on."""
    subscriber = stack.enter_context(Subscriber("m", url, follower=True))
    enrol(subscriber)
    return subscriber.follow(checkpoints=True, **{"until_end": True, "timeout": 30} | options)


def newest(url, step):
    with Subscriber("m", url) as reader:
        return seen(reader.pull(min_step=step, timeout=20))


def missed(caplog):
    return [message for message in caplog.messages if message.startswith("Missed")]


@pytest.mark.parametrize("last", [14, 15])
@pytest.mark.parametrize(("buffers", "every_n_steps"), [(1, 1), (2, 1), (2, 0), (3, 3)])
def test_a_slow_evaluator_gets_every_checkpoint_and_then_the_final_weights(
    url, stack, start, background, caplog, buffers, every_n_steps, last
):
    job = start(buffers=buffers, every_n_steps=every_n_steps)
    versions = evaluator(stack, url)
    training = background(lambda: (job.save(*range(2, 15, 2)), job.finish(last)))
    found = [time.sleep(0.1) or seen(weights) for weights in versions]
    training.result()
    assert found == [(step, True, ()) for step in range(2, 15, 2)] + [(15, False, ())] * (last == 15)
    assert job.schedule.metrics()["mx/failures"] == 0 and not missed(caplog) and "is gone" not in caplog.text


def test_steps_and_other_readers_go_on_and_only_the_next_checkpoint_waits(url, stack, start, background):
    job = start()
    versions = evaluator(stack, url)
    (name,) = checkpoint_followers(url)
    job.save(2)
    assert newest(url, 2) == (2, True, ())
    for step in range(3, 9):
        job.train(step)
        assert newest(url, step) == (step, False, ())
    assert [(each.step, each.held_by) for each in status(url).versions if each.held_by] == [(2, [name])]

    saving = background(job.save, 8)
    until(lambda: status(url).waiting_for == name)
    assert f"The trainer waits for {name}" in cli("status", "m", url=url)
    assert newest(url, 8) == (8, True, ()) and not saving.done()
    first = next(versions)
    saving.result(20)
    job.train(9)
    assert newest(url, 9) == (9, False, ())
    assert [seen(first), seen(next(versions))] == [(2, True, ()), (8, True, ())]
    until(lambda: len(ready_versions(url, first.run_id)) == 1)


@pytest.mark.parametrize(("buffers", "every_n_steps"), [(3, 1), (2, 0)])
def test_a_checkpoint_that_finds_a_buffer_does_not_wait(url, stack, start, caplog, buffers, every_n_steps):
    job = start(buffers=buffers, every_n_steps=every_n_steps)
    versions = evaluator(stack, url)
    job.save(2, 4, 4)
    job.train(7)
    assert [seen(next(versions)) for _ in range(2)] == [(2, True, ()), (4, True, ())]
    assert "given up" not in caplog.text


@pytest.mark.parametrize("every_n_steps", [0, 1])
def test_after_the_timeout_only_the_slow_follower_misses_one_and_is_told(
    url, stack, start, background, caplog, every_n_steps
):
    job = start(timeout=2, on_error="raise", every_n_steps=every_n_steps, buffers=1 + every_n_steps)
    slow = evaluator(stack, url)
    (name,) = checkpoint_followers(url)
    fast = background(list, evaluator(stack, url))
    job.save(2, 4)
    assert f"waited 2 s for {name} to read the checkpoint of step 2, which is now given up" in caplog.text
    assert seen(next(slow)) == (4, True, (2,))
    assert missed(caplog) == [
        "Missed the checkpoint of step 2 of 'm': the trainer needed its buffer, and had waited 2 s for this reader"
    ]
    closing = background(job.finish, 5)
    assert [seen(each) for each in slow] == [(5, False, ())]
    assert [seen(each) for each in fast.result()] == [(2, True, ()), (4, True, ()), (5, False, ())]
    closing.result()


def test_checkpoints_are_kept_while_a_waiting_follower_finds_the_run(url, stack, start, background, monkeypatch):
    monkeypatch.setattr("mx_plugins.publish.followers.FINDING_SECONDS", 60.0)
    job = start()
    job.save(1)
    training = background(lambda: (job.save(2, 3), job.finish(3)))
    until(lambda: status(url).waiting_for)
    versions = stack.enter_context(Subscriber("m", url)).follow(checkpoints=True, until_end=True, timeout=30)
    assert [seen(each) for each in versions] == [(step, True, ()) for step in (1, 2, 3)]
    training.result(30)


def test_a_run_that_ends_without_a_checkpoint_is_warned_of(url, stack, start, background, caplog):
    job = start()
    versions = evaluator(stack, url)
    closing = background(job.finish, 1)
    assert [seen(each) for each in versions] == [(1, False, ())] and "has ended without a checkpoint" in caplog.text
    closing.result()


def test_nothing_is_kept_without_a_follower_and_a_late_one_is_told(url, stack, start, caplog):
    job = start()
    job.save(2, 4, 6)
    with Subscriber("m", url) as subscriber:
        assert seen(next(subscriber.follow(checkpoints=True))) == (6, True, (2, 4))
        until(lambda: not checkpoint_followers(url))
        job.save(8, 10)
        assert seen(next(subscriber.follow(checkpoints=True))) == (10, True, (8,))
    assert "steps 2, 4 of 'm': this reader was not following then" in missed(caplog)[0]
    assert "given up" not in caplog.text


@pytest.mark.parametrize("every_n_steps", [0, 1])
def test_a_checkpoint_that_cannot_be_published_is_named(url, stack, start, caplog, every_n_steps):
    job = start(every_n_steps=every_n_steps)
    versions = evaluator(stack, url)
    job.save(2, poisoned=True)
    job.save(3)
    assert seen(next(versions)) == (3, True, (2,))
    (warning,) = missed(caplog)
    assert "step 2 of 'm': it could not be published" in warning and "NaN" in warning


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"on_checkpoint": False}, "set on_checkpoint=True"),
        ({"saves": False}, "turn on the trainer's own checkpointing"),
        ({"staging": "in_place", "max_lag_steps": 0}, "set staging to device or host"),
    ],
)
def test_a_job_that_publishes_no_checkpoints_is_an_error_with_the_fix(url, start, background, settings, fix):
    starting = background(start, **settings)
    with Subscriber("m", url) as subscriber:
        with pytest.raises(ConfigError, match=f"the job of 'm' publishes no checkpoints: {fix}"):
            next(subscriber.follow(checkpoints=True, timeout=30))
        assert seen(subscriber.pull()) == (0, False, ())
        starting.result()


def test_a_loop_of_ones_own_says_which_steps_it_saved(url, stack):
    state = weights_at(0)
    with publisher(url) as trainer:
        trainer.bind(state)
        with pytest.raises(ConfigError, match="checkpoint=True, set on_checkpoint=True"):
            trainer.publish(0, checkpoint=True)
    trainer = publisher(url, on_checkpoint=True, buffers=3)
    stack.callback(trainer.abort)
    trainer.bind(state)
    versions = evaluator(stack, url)
    for step in (5, 6, 3, 4):  # It has gone back to an earlier state.
        for name, values in weights_at(step).items():
            state[name].copy_(values)
        trainer.publish(step, checkpoint=step % 2, wait=False).wait()
    assert [seen(next(versions)) for _ in range(2)] == [(5, True, ()), (3, True, ())]


def test_an_evaluator_does_not_count_for_max_lag_steps(url, stack, start, background):
    rollouts = stack.enter_context(Subscriber("m", url))
    steps = background(lambda: [each.step for each in rollouts.follow(until_end=True, timeout=30)])
    job = start(max_lag_steps=0)
    versions = evaluator(stack, url)
    job.save(2)
    job.train(6)
    closing = background(job.finish, 6)
    assert [seen(each) for each in versions] == [(2, True, ()), (6, False, ())]
    assert steps.result() == list(range(7))
    closing.result()


def test_closing_gives_a_follower_its_timeout_for_each_checkpoint(url, stack, start, background):
    job = start(timeout=3, buffers=4)
    versions = evaluator(stack, url)
    job.save(1, 2, 3)
    closing = background(job.finish, 4)
    assert [time.sleep(1.2) or seen(each)[0] for each in versions] == [1, 2, 3, 4]
    closing.result()


def test_a_run_that_closes_without_its_follower_has_told_it_what_was_left(url, stack, start, caplog):
    job = start(timeout=2, buffers=3)
    versions = evaluator(stack, url)
    job.save(2, 4)
    job.finish(5)
    assert list(versions) == []
    checkpoints, final = missed(caplog)
    assert "steps 2, 4 of 'm'" in checkpoints and "closed before this reader came" in checkpoints
    assert final == "Missed the final weights of 'm', at step 5"


def save(trainer):
    trainer.schedule.after_checkpoint(trainer.step)


@pytest.mark.slow
def test_two_ranks_outlast_the_timeout_and_what_their_death_takes_is_named(url, stack, spawn, start, caplog):
    job = Job(spawn, url, on_checkpoint=True, timeout=3)
    job.at()
    versions = evaluator(stack, url, until_end=False)
    for _ in range(2):
        job.train(2)
        job.apply(save)
    assert seen(next(versions)) == (4, True, (2,))
    job.train(2)
    job.apply(save)
    job.train(2, pause=0.5)
    job.kill()
    start(4, shift=100).save(6)
    assert seen(next(versions), 100) == (6, True, (6,))
    assert "stopped before this reader came for it" in missed(caplog)[1]
    assert "If it saved a checkpoint after step 6, that is missed too" in caplog.text


class Evaluator:
    def __init__(self, url):
        self.subscriber = Subscriber("m", url, follower=True)
        enrol(self.subscriber)


def test_a_dead_follower_releases_its_hold_and_a_busy_one_does_not(url, stack, start, spawn, monkeypatch, caplog):
    job = start(timeout=60)
    dead = spawn(Evaluator, url)
    dead.made.result()
    monkeypatch.setattr("mx_plugins.subscribe.receiver.HEARTBEAT", 0.2)
    monkeypatch.setattr("mx_plugins.subscribe.run_client.HEARTBEAT", 0.2)
    busy = evaluator(stack, url)
    assert len(checkpoint_followers(url)) == 2
    job.save(2)
    assert seen(next(busy)) == (2, True, ())
    dead.kill()
    monkeypatch.setattr("mx_plugins.publish.followers.READER_TTL", 2.0)
    job.save(4)
    job.train(6)
    time.sleep(2.5)
    job.train(8)
    assert seen(next(busy)) == (4, True, ()) and "given up" not in caplog.text


def test_a_kept_checkpoint_outlasts_the_control_plane(stack):
    port = free_port()
    with ControlServer(port=port) as server:
        url = server.address
        job = stack.enter_context(SavingJob(url, timeout=4, buffers=3))
        versions = evaluator(stack, url)
        job.save(2)
        job.train(4)
        assert newest(url, 4) == (4, False, ())
    job.save(4)  # Its step is published already.
    with ControlServer(port=port):
        until(lambda: job.train(job.step + 1) or newest(url, 0)[0] > 5)
        assert [seen(next(versions)) for _ in range(2)] == [(2, True, ()), (4, True, ())]
        stack.close()


def test_a_stock_reader_does_not_displace_a_kept_checkpoint(url, stack, start):
    job = start()
    versions = evaluator(stack, url)
    with Subscriber("m", url) as reader:
        for step in range(1, 7):
            job.save(step) if step == 2 else job.train(step)
            weights = reader.pull(min_step=step)
            manifests(url, weights.version_id)  # By the call that a stock reader makes.
    assert seen(next(versions)) == (2, True, ())


def test_checkpoints_come_as_deltas_into_a_target_also_after_a_newer_pull(url, stack, start):
    job = start(deltas="on", buffers=3)
    target = weights_at(-1)
    subscriber = stack.enter_context(Subscriber("m", url, follower=True))
    enrol(subscriber)
    versions = subscriber.follow(into=target, checkpoints=True, timeout=30)
    job.save(1, 2)
    assert next(versions).step == 1 and holds(target, 1, sparse=True)
    assert next(versions).bytes_saved > 0 and holds(target, 2, sparse=True)
    job.save(3)
    job.train(4)
    assert subscriber.pull(into=target, min_step=4).step == 4
    assert next(versions).step == 3 and holds(target, 3, sparse=True)


def test_a_checkpoint_that_an_interrupt_keeps_from_the_caller_is_named(url, start):
    job = start()
    job.save(2)
    with Subscriber("m", url, follower=True) as subscriber:
        with patch.object(Receiver, "_handing_over", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            next(subscriber.follow(checkpoints=True))
        job.save(4)
        assert seen(next(subscriber.follow(checkpoints=True))) == (4, True, (2,))
        with pytest.raises(WaitTimeout, match="for the next checkpoint of 'm'"):
            next(subscriber.follow(checkpoints=True, timeout=0.1))
    assert "mx-checkpoints" not in [thread.name for thread in threading.enumerate()]
