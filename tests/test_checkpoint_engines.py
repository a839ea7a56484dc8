"""Every checkpoint of the real trainers reaches an evaluator that is slower than they are."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
from checkpoint_jobs import status
from support import assert_exported, train_megatron, train_titan, until
from test_torchtitan import override
from test_transformers import ranks, train  # noqa: F401  The first is a fixture.
from trainer_jobs import assert_saved, save_base

from mx_plugins import ConfigError, Subscriber
from mx_plugins.publish.schedule import Schedule
from mx_plugins.testing.tiny import TinyJob

SAVE_EVERY = 2
STEPS = 7
SAVED = [2, 4, 6, 7]
"""Each trainer also saves its last step."""


class Engine(NamedTuple):
    """`start(settings, saves)` returns the job's future. `check(versions, steps)` compares with its own weights."""

    start: Callable
    check: Callable


def after_an_evaluator_has_come(url, job, *arguments):
    """A tiny job would be past its first checkpoint before any reader had found it."""
    start = Schedule.start

    def start_and_wait(schedule, *args, **options):
        start(schedule, *args, **options)
        until(lambda: status(url).readers, 120)

    Schedule.start = start_and_wait
    job(*arguments)


def tiny_job(folder, settings, saves):
    TinyJob(steps=STEPS, checkpoint_every=SAVE_EVERY if saves else None, mx=settings, export_steps=SAVED).write(folder)


def torchtitan(request, folder, url, version, route):
    def start(settings, saves):
        tiny_job(folder, settings if route == "recipe" else None, saves)
        arguments = override(**settings) if route == "override" else ()
        launcher = request.getfixturevalue("titan_launchers")(version)
        return launcher.start(2, after_an_evaluator_has_come, url, train_titan, folder, *arguments)

    return Engine(start, lambda versions, steps: assert_exported(versions, folder, steps))


def bridge(request, folder, url):
    def start(settings, saves):
        tiny_job(folder, settings, saves)
        return request.getfixturevalue("megatron").start(2, after_an_evaluator_has_come, url, train_megatron, folder)

    return Engine(start, lambda versions, steps: assert_exported(versions, folder, steps))


def hugging_face(request, folder, url):
    def start(settings, saves):
        save_base(folder)
        options = {"max_steps": STEPS, "save_steps": SAVE_EVERY, "save_strategy": "steps" if saves else "no"}
        return request.getfixturevalue("ranks").start(
            2, after_an_evaluator_has_come, url, train, folder, settings, options | {"fsdp": True}
        )

    return Engine(start, lambda versions, steps: assert_saved(versions, folder, steps))


ENGINES = {
    "torchtitan 0.4.0, recipe": partial(torchtitan, version="0.4.0", route="recipe"),
    "torchtitan 0.5.0, override": partial(torchtitan, version="0.5.0", route="override"),
    "Megatron-Bridge": bridge,
    "Hugging Face Trainer, FSDP2": hugging_face,
}


@pytest.fixture(params=ENGINES)
def engine(request, tmp_path, url):
    return ENGINES[request.param](request, tmp_path, url)


def settings(url):
    return {"model_name": "m", "server_url": url, "on_checkpoint": True, "on_error": "raise", "timeout": 120}


@pytest.mark.slow
def test_a_slow_evaluator_misses_none(engine, url):
    job = engine.start(settings(url), saves=True)

    def training_waits():
        """For this reader: at a checkpoint, or at the end."""
        found = status(url)
        return found.waiting_for or found.newest.step == STEPS

    versions = []
    with Subscriber("m", url) as subscriber:
        for weights in subscriber.follow(checkpoints=True, until_end=True, timeout=240):
            versions.append(weights)
            if weights.step < STEPS:
                until(training_waits, 120)
    job.result()
    assert [(each.step, each.checkpoint, each.missed_checkpoints) for each in versions] == [
        (step, True, ()) for step in SAVED
    ]
    engine.check({each.step: each for each in versions}, SAVED)


@pytest.mark.slow
def test_a_trainer_that_saves_none_says_so(engine, url):
    job = engine.start(settings(url), saves=False)
    with Subscriber("m", url) as subscriber:
        with pytest.raises(ConfigError, match="turn on the trainer's own checkpointing"):
            next(subscriber.follow(checkpoints=True, timeout=240))
        subscriber.pull()
    job.result()
