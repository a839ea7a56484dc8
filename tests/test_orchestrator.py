"""Versions that a driver creates and releases."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import control, leased, publisher, until

from mx_plugins import ConfigError, Orchestrator, PublishError, PullError, Subscriber, WaitTimeout
from mx_plugins.protocol import refit_pb2 as pb


@pytest.fixture
def state():
    return {"w": torch.zeros(4)}


@pytest.fixture
def driver(url):
    with Orchestrator("m", url) as driver:
        yield driver


def test_a_version_is_kept_until_the_driver_and_its_readers_let_go(url, driver, state):
    with publisher(url, timeout=0.5) as trainer, Subscriber("m", url) as reader:
        slots = [trainer.bind(state), None]
        ids = [driver.create_version(slots) for _ in range(3)]
        for step in (0, 1):
            state["w"].fill_(step)
            assert trainer.publish(step, version_id=ids[step]).version_id == ids[step]
        state["w"].fill_(2)
        with pytest.raises(WaitTimeout, match="the orchestrator's missing release"):
            trainer.publish(2, version_id=ids[2])
        weights = reader.pull(version_id=ids[0])
        assert (weights.step, weights.tensors["w"][0]) == (0, 0) and weights.run_id
        with leased(url, ids[0]), pytest.raises(WaitTimeout, match="a reader's lease"):
            driver.release(ids[0])
            trainer.publish(2, version_id=ids[2])
        trainer.publish(2, version_id=ids[2])
        assert reader.pull(min_step=2).version_id == ids[2]
        assert reader.pull(version_id=ids[1]).tensors["w"][0] == 1
        driver.release(ids[1])
        assert trainer.publish(3).version_id.endswith("/1")


def test_pulls_by_id_count_for_max_lag_steps(url, driver, state):
    with publisher(url, max_lag_steps=0) as trainer, Subscriber("m", url) as reader, ThreadPoolExecutor() as pool:
        version_id = driver.create_version([trainer.bind(state)])
        publishing = pool.submit(trainer.publish, 5, version_id=version_id)
        with pytest.raises(TimeoutError):
            publishing.result(0.3)
        assert reader.pull(version_id=version_id).step == 5
        publishing.result()


def test_a_version_that_cannot_be_filled_is_refused_by_name_and_the_next_works(url, driver, state):
    with publisher(url) as trainer, Orchestrator("other", url) as stranger, control(url) as client:
        slot = trainer.bind(state)
        trainer.publish(0, version_id=(used := driver.create_version(slot))).wait()
        refused = {
            "has no version 'absent'": "absent",
            "version of 'other'": stranger.create_version(slot),
            "differs in extra": driver.create_version([slot, "extra"]),
            "already been published": used,
            "must be text": 7,
        }
        for message, version_id in refused.items():
            with pytest.raises(ConfigError, match=message):
                trainer.publish(1, version_id=version_id)
        trainer.publish(1, version_id=(good := driver.create_version(slot))).wait()
        assert len(client.shards(good)) == 1


def test_readers_of_a_version_that_failed_are_not_left_waiting(url, driver, state):
    with publisher(url, timeout=2) as trainer, Subscriber("m", url) as reader:
        version_id = driver.create_version(trainer.bind(state))
        state["w"].fill_(torch.nan)
        with pytest.raises(PublishError, match="NaN"):
            trainer.publish(1, version_id=version_id).wait()
        with pytest.raises(PullError, match="retired"):
            reader.pull(version_id=version_id, timeout=20)


def test_a_killed_trainer_leaves_no_version_of_its_driver_ready(url, spawn):
    trainer = spawn(publisher, url)
    with Orchestrator("m", url) as driver, control(url) as client:
        slot = trainer.bind({"w": torch.ones(2)})
        ids = [driver.create_version(slot) for _ in range(2)]
        for version_id in ids:
            trainer.start("publish", 1, version_id=version_id)  # Its result cannot be pickled.
            until(lambda: client.version(version_id).state == pb.READY)  # noqa: B023
        trainer.kill()
        until(lambda: all(client.version(each).state == pb.RELEASING for each in ids))
