"""A subscriber under Ctrl-C, `close` from another thread, a fork, and its own deadlines."""

import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from support import assert_same, publisher, until

from mx_plugins import MxError, PullError, Subscriber, WaitTimeout
from mx_plugins.protocol.control import Control
from mx_plugins.subscribe.targets import Targets
from mx_plugins.transport.nixl import Nixl


def filled(value):
    """Each dtype is installed by a call of its own, so an interrupt has places to land."""
    dtypes = (torch.bfloat16, torch.float32, torch.float16)
    return {f"w{number}": torch.full((1000,), value, dtype=dtype) for number, dtype in enumerate(dtypes)}


def values(target):
    return {value for tensor in target.values() for value in tensor.unique().tolist()}


@pytest.fixture
def trainer(url):
    trainer = publisher(url)
    trainer.bind(filled(1))
    trainer.publish(1).wait()
    yield trainer
    trainer.abort()


@pytest.fixture
def reader(url, trainer):
    with Subscriber("m", url, timeout=30) as reader:
        yield reader


@pytest.fixture
def ctrl_c():
    """Interrupts the main thread, from any thread."""
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


def preceded_by(action, function):
    def call(*args, **options):
        action()
        time.sleep(0.05)
        return function(*args, **options)

    return call


CALLS = {
    "pull": lambda reader, target: reader.pull(into=target),
    "follow": lambda reader, target: next(reader.follow(into=target)),
    "prefetch": lambda reader, target: reader.prefetch(into=target).install(),
}


@pytest.mark.parametrize("call", CALLS)
def test_interrupts_during_an_install_wait_for_its_end(reader, ctrl_c, monkeypatch, call):
    target = filled(0)
    monkeypatch.setattr(torch, "_foreach_copy_", preceded_by(ctrl_c, torch._foreach_copy_))
    with pytest.raises(KeyboardInterrupt):
        CALLS[call](reader, target)
    assert_same(target, filled(1))


@pytest.mark.parametrize("direct", [False, True])
def test_an_interrupt_during_a_read_leaves_the_target_whole(reader, ctrl_c, monkeypatch, direct):
    target = filled(0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Nixl, "read", preceded_by(ctrl_c, Nixl.read))
        reader.pull(into=target, direct=direct)
    assert values(target) == {direct}
    assert reader.describe() and values(target) == {direct}, "the cancelled pull went on to install"
    assert reader.pull(into=target, direct=direct).step == 1 and reader.plans_made == 1


def test_an_interrupted_direct_read_that_hangs_says_that_the_target_is_mixed(reader, ctrl_c, monkeypatch):
    def hang(transport, transfer, waiting):
        ctrl_c()
        while True:
            waiting(next(iter(transport._connected))[1])
            time.sleep(0.01)

    monkeypatch.setattr("mx_plugins.subscribe.session.DIRECT_GRACE", 0.1)
    monkeypatch.setattr(Nixl, "read", hang)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        reader.pull(into=filled(0), direct=True)
    assert "the target is now mixed" in interrupt.value.__notes__[0]


@pytest.mark.parametrize("call", CALLS)
def test_interrupts_at_any_moment_leave_the_subscriber_usable(reader, ctrl_c, call):
    chance = random.Random(0)
    target = filled(0)
    reader.pull(into=target)
    span = reader.pull(into=target).pull_seconds
    for _ in range(25):
        torch._foreach_zero_(list(target.values()))
        with suppress(KeyboardInterrupt):
            threading.Timer(chance.uniform(0.001, 2 * span), ctrl_c).start()
            while True:
                CALLS[call](reader, target)
        assert values(target) in ({0}, {1})
        assert reader.pull(into=target, timeout=10).step == 1 and values(target) == {1}


def test_an_interrupted_wait_for_a_prefetch_can_be_taken_up_again(trainer, reader, ctrl_c):
    pending = reader.prefetch(min_step=2)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, ctrl_c).start()
        pending.install()
    trainer.publish(2)
    assert pending.install().step == 2


def test_close_from_another_thread_ends_a_follow_and_a_pull(url, reader):
    steps = []
    with ThreadPoolExecutor() as pool, Subscriber("m", url) as waiting, Subscriber("no such model", url) as lost:
        following = pool.submit(lambda: [steps.append(weights.step) for weights in reader.follow()])
        pulls = [pool.submit(each.pull, min_step=9) for each in (waiting, lost)]
        until(lambda: steps)
        for each in (reader, waiting, lost):
            each.close()
        following.result(5)
        for pull in pulls:
            with pytest.raises(MxError, match="this subscriber is closed"):
                pull.result(5)
    assert steps == [1]
    with pytest.raises(MxError, match="this subscriber is closed"):
        reader.follow()


def test_a_target_that_hangs_loses_its_lease_at_the_deadline(reader, monkeypatch):
    released = threading.Event()

    class Stuck(dict):
        def items(self):
            assert released.wait(20)
            return super().items()

    release = Control.release
    monkeypatch.setattr(Control, "release", lambda *args: (release(*args), released.set())[0])
    target = Stuck(filled(0))
    with pytest.raises(WaitTimeout, match="waited 1 s for into="):
        reader.pull(into=target, timeout=1)
    assert values(target) == {0}


def test_a_read_that_hangs_stops_renewing_its_lease(url, trainer, monkeypatch):
    read = Nixl.read
    monkeypatch.setattr("mx_plugins.subscribe.receiver._SHORTEST_LEASE", 1)
    monkeypatch.setattr(Nixl, "read", lambda *args: (read(*args), time.sleep(2.5)))
    target = filled(0)
    with Subscriber("m", url, timeout=1) as reader, pytest.raises(PullError, match="ran out during the read"):
        reader.pull(into=target)
    assert values(target) == {0}


def test_a_long_wait_for_a_live_trainer_is_a_warning_only_the_first_time(reader, monkeypatch, caplog):
    monkeypatch.setattr("mx_plugins.subscribe.worker.PATIENCE", 0.2)
    reader.pull()
    caplog.clear()
    caplog.set_level("INFO", "mx_plugins.subscribe")
    for _ in range(2):
        with pytest.raises(WaitTimeout):
            reader.pull(min_step=9, timeout=0.5)
    notices = [record for record in caplog.records if "'m': its trainer, whose rank 0 is at" in record.message]
    assert [record.levelname for record in notices] == ["WARNING", "INFO"]


FORKING = """
import os, sys
from mx_plugins import MxError, Subscriber

with Subscriber("m", sys.argv[1], timeout=10) as reader:
    versions = reader.follow()
    next(versions)
    pending = reader.prefetch()
    if (child := os.fork()) == 0:
        for call in (pending.install, reader.pull):
            try:
                call()
            except MxError as error:
                print(error)
        sys.exit()  # Closes the subscriber, and runs every exit handler and destructor.
    print(os.waitpid(child, 0)[1], pending.install().step, reader.pull().step, reader.plans_made)
Subscriber("m", sys.argv[1]).prefetch(min_step=9)  # It must not hold up the exit.
"""


def test_a_forked_child_leaves_its_parents_subscriber_alone(url, trainer):
    done = subprocess.run([sys.executable, "-c", FORKING, url], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    *refusals, parent = done.stdout.splitlines()
    assert ["make a new one here" in line for line in refusals] == [True, True]
    assert parent == "0 1 1 1"


def test_a_follower_that_is_frozen_while_it_lists_its_target_goes_on(url, monkeypatch):
    freezes = [3.5]
    list_tensors = Targets.__init__

    def frozen_once(self, into):
        time.sleep(freezes.pop() if freezes else 0)
        list_tensors(self, into)

    monkeypatch.setattr(Targets, "__init__", frozen_once)
    target = filled(0)
    with publisher(url) as trainer, Subscriber("m", url, timeout=3) as subscriber:
        trainer.bind(filled(1))
        trainer.publish(1).wait()
        assert next(subscriber.follow(into=target)).step == 1
    assert values(target) == {1} and not freezes
