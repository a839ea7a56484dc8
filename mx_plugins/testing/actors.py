"""A trainer rank and a reader for `Remote`. The weights are a function of the step, so any mix of two shows."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from logging.handlers import BufferingHandler
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from mx_plugins import PublishConfig, Subscriber, WaitTimeout, Weights
from mx_plugins.checkpoint.binding import bind_plain
from mx_plugins.protocol.timing import Deadline
from mx_plugins.publish.schedule import Schedule
from mx_plugins.transport.nixl import Nixl


def weights_at(step: float, sparse: bool = False) -> dict[str, torch.Tensor]:
    """With `sparse`, a step changes only one value in 100, as deltas need."""
    places = torch.arange(100_000.0)
    last_changed = step - (step - places).remainder(100) if sparse else step
    return {f"w{index}": places.remainder(251).add(last_changed + index) for index in range(4)}


def holds(tensors: Mapping[str, torch.Tensor], step: int, sparse: bool = False) -> bool:
    return all(torch.equal(tensors[name], expected) for name, expected in weights_at(step, sparse).items())


class Actor:
    step: int

    def __init__(self) -> None:
        torch.set_num_threads(1)
        self._log = BufferingHandler(1000)
        logging.getLogger("mx_plugins").addHandler(self._log)

    def logged(self) -> list[str]:
        return [record.getMessage() for record in self._log.buffer]

    def at(self) -> int:
        return self.step

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self, *args)


class Trainer(Actor):
    """One data-parallel rank, on the engine hooks' schedule. The ranks meet in the file `store`."""

    def __init__(self, rank: int, ranks: int, store: str, step: int, settings: dict[str, Any]) -> None:
        super().__init__()
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
        self._sparse = settings.get("deltas") == "on"
        self.state, self.step = weights_at(step, self._sparse), step
        self.schedule = Schedule(PublishConfig(**settings))
        self.schedule.start(lambda: bind_plain(self.state, self.schedule.config, (), ()), step)

    def train(self, steps: int = 1, *, pause: float = 0.0, poisoned: bool = False) -> list[float]:
        """Returns the seconds that each step spent in the hook."""
        seconds = []
        for self.step in range(self.step + 1, self.step + steps + 1):  # noqa: B020
            time.sleep(pause)
            for name, values in weights_at(math.nan if poisoned else self.step, self._sparse).items():
                self.state[name].copy_(values)
            start = time.monotonic()
            self.schedule.after_step(self.step)
            seconds.append(time.monotonic() - start)
        return seconds

    def stats(self) -> dict[str, float]:
        return self.schedule.metrics()

    def finish(self) -> None:
        self.schedule.finish(self.step)


class Reader(Actor):
    """Checks every byte that it pulls, and that a failed pull has changed none."""

    def __init__(self, model_name: str, server_url: str, timeout: float = 20.0, sparse: bool = False) -> None:
        super().__init__()
        self._sparse = sparse
        self.deltas = 0
        self.subscriber = Subscriber(model_name, server_url, timeout=timeout)
        self.target, self.step = weights_at(-1, sparse), -1
        self.pulls = 0
        self._last: tuple[str | None, int] | None = None
        self._failure: BaseException | None = None

    def _check(self, weights: Weights) -> None:
        assert weights.step is not None and holds(self.target, weights.step, self._sparse), (
            f"{weights.version_id} is torn"
        )
        self.step, self._last = weights.step, (weights.run_id, weights.step)
        self.pulls += 1
        self.deltas += weights.changed_share is not None

    def pull(self, *, signal: tuple[int, int] | None = None, **options: Any) -> Weights:
        """`signal` is a process id and the signal that it gets once the version is leased and the read begins."""
        read, signals = Nixl.read, [signal] if signal else []

        def interrupted(*args: Any) -> None:
            if signals:
                os.kill(*signals.pop())
                time.sleep(0.1)
            read(*args)

        try:
            with patch.object(Nixl, "read", interrupted):
                weights = self.subscriber.pull(into=self.target, **options)
        except Exception:
            assert holds(self.target, self.step, self._sparse), "a failed pull changed the target"
            raise
        self._check(weights)
        return Weights({}, *list(vars(weights).values())[1:])

    def follow(self, pause: float = 0.0) -> None:
        """From now on, in the background."""

        def follow() -> None:
            try:
                for weights in self.subscriber.follow(into=self.target):
                    self._check(weights)
                    time.sleep(pause)
            except BaseException as error:
                self._failure = error

        threading.Thread(target=follow, daemon=True).start()

    def progress(self) -> int:
        """The pulls so far. Raises what has stopped it from following, such as a wrong byte."""
        if self._failure:
            raise self._failure
        return self.pulls

    def reach(self, step: int | None, timeout: float = 30.0) -> tuple[str | None, int]:
        """Wait until following has installed exactly this step, or any. Returns its run, and the pulls so far."""
        for _ in Deadline(timeout).attempts():
            if self.progress() and self._last and step in (None, self._last[1]):
                return self._last[0], self.pulls
        raise WaitTimeout(f"the follower is at {self._last}, not at step {step}")
