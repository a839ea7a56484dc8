"""A job on the engine hooks' schedule whose weights tell their step, for the tests of checkpoints."""

import math
from contextlib import suppress

from support import control

from mx_plugins import PublishConfig, WaitTimeout
from mx_plugins.checkpoint.binding import bind_plain
from mx_plugins.cli.job_status import read_status
from mx_plugins.publish.schedule import Schedule
from mx_plugins.testing.actors import holds, weights_at


class SavingJob:
    """`shift` is added to every weight, which tells two runs apart."""

    def __init__(self, url, step=0, *, shift=0, saves=True, **settings):
        settings = {"model_name": "m", "server_url": url, "timeout": 30, "on_checkpoint": True} | settings
        self.sparse = settings.get("deltas") == "on"
        self.step = step
        self.shift = shift
        self.state = weights_at(step + shift, self.sparse)
        self.schedule = Schedule(PublishConfig(**settings))
        self.schedule.start(lambda: bind_plain(self.state, self.schedule.config, (), ()), step, saves=saves)

    def train(self, until, *, poisoned=False):
        while self.step < until:
            self.step += 1
            for name, values in weights_at(math.nan if poisoned else self.step + self.shift, self.sparse).items():
                self.state[name].copy_(values)
            self.schedule.after_step(self.step)

    def save(self, *steps, poisoned=False):
        """Train up to each step, and save it."""
        for step in steps:
            self.train(step, poisoned=poisoned)
            self.schedule.after_checkpoint(step)

    def finish(self, step):
        self.train(step)
        self.schedule.finish(step)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.schedule.abort()


def status(url, model_name="m"):
    with control(url, model_name) as client:
        return read_status(client)


def checkpoint_followers(url, model_name="m"):
    return [reader.id for reader in status(url, model_name).readers if reader.following and reader.checkpoints]


def enrol(subscriber):
    """Have a subscriber that was made with `follower=True` count as a follower of checkpoints, before the first."""
    with suppress(WaitTimeout):
        raise AssertionError(next(subscriber.follow(checkpoints=True, timeout=0)))


def seen(weights, shift=0):
    """A version's step, whether it is a checkpoint, and what was missed before it. Its bytes must be that step's."""
    assert holds(weights.tensors, weights.step + shift)
    return weights.step, weights.checkpoint, weights.missed_checkpoints
