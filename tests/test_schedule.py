"""When the engine hooks publish, and what they do about failures."""

import pytest
import torch
from support import control, leased, published_steps, publisher

from mx_plugins import ControlServer, PublishConfig, PublishError, Subscriber
from mx_plugins.checkpoint.binding import bind_plain
from mx_plugins.protocol import runs
from mx_plugins.publish.schedule import Schedule


@pytest.fixture
def state():
    return {"w": torch.ones(4)}


@pytest.fixture
def start(url, state):
    schedules = []

    def start(**settings):
        schedules.append(Schedule(PublishConfig(model_name="m", server_url=url, timeout=30, **settings)))
        schedules[-1].start(lambda: bind_plain(state, schedules[-1].config, (), ()), 0)
        return schedules[-1]

    yield start
    for schedule in schedules:
        schedule.abort()


def test_a_skipped_step_is_made_up_at_the_next_one(url, start, caplog):
    schedule = start(every_n_steps=3, buffers=1)
    with Subscriber("m", url) as reader, leased(url, reader.pull().version_id):
        for step in (1, 2, 3, 4):
            schedule.after_step(step)
    schedule.after_step(5)
    schedule.after_checkpoint(5)
    schedule.finish(7)
    assert published_steps(url) == [0, 5, 7]
    assert schedule.metrics()["mx/skips"] == 2
    assert len([message for message in caplog.messages if message.startswith("Skipped publishing step 3")]) == 1


def test_by_default_a_failed_publish_is_counted_and_training_goes_on(url, start, state, caplog):
    schedule = start(every_n_steps=0, on_checkpoint=True)
    state["w"].fill_(torch.nan)
    schedule.after_checkpoint(1)
    state["w"].fill_(2)
    schedule.after_checkpoint(2)
    with Subscriber("m", url) as reader:
        assert reader.pull(min_step=1).step == 2
    assert schedule.metrics()["mx/failures"] == 1 and "step 1 was not published: rank 0: NaN or Inf in w" in caplog.text


def test_on_error_raise_stops_the_job_even_for_its_final_weights(url, start, state):
    schedule = start(on_error="raise")
    state["w"].fill_(torch.inf)
    with pytest.raises(PublishError, match="NaN or Inf in w"):
        schedule.finish(1)
    with control(url) as client:
        assert runs.newest_run(client).closed


def test_a_checkpoint_that_an_outage_cost_is_not_replaced_by_later_weights(state):
    with ControlServer(port=0) as server:
        schedule = Schedule(
            PublishConfig(model_name="m", server_url=server.address, every_n_steps=0, on_checkpoint=True)
        )
        schedule.start(lambda: bind_plain(state, schedule.config, (), ()), 0)
    schedule.after_checkpoint(10)
    with ControlServer(port=int(server.address.rpartition(":")[2])):
        schedule.after_step(11)
        assert schedule.metrics()["mx/version"] == 1 and schedule.metrics()["mx/failures"] >= 1
        schedule.abort()


def test_a_loop_of_ones_own_can_skip_as_the_hooks_do(url, state, caplog):
    with publisher(url, buffers=1) as trainer:
        trainer.bind(state)
        (first := trainer.publish(0)).wait()
        with leased(url, first.version_id):
            assert [trainer.publish(step, wait=False).version_id for step in (1, 2)] == [None, None]
        assert trainer.publish(3, wait=False).version_id
    assert len(caplog.messages) == 1 and trainer.stats.skips == 2
