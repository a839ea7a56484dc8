"""The subscriber: any process's way to get a trainer's weights."""

import atexit
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Self

import torch

from mx_plugins.errors import LayoutError, MxError
from mx_plugins.protocol.timing import Deadline
from mx_plugins.subscribe.plan import Plan
from mx_plugins.subscribe.receiver import Received, Receiver
from mx_plugins.subscribe.sources import Sources
from mx_plugins.subscribe.targets import Target, Targets
from mx_plugins.transport.memory import work_beside

_Fetched = tuple[Plan, Mapping[str, torch.Tensor]]


@dataclass(frozen=True)
class Weights:
    """One whole version. `step` and `run_id` are None for a version that ModelExpress's own trainer made."""

    tensors: Mapping[str, torch.Tensor] = field(repr=False)
    """The caller's own with `into=`; otherwise new CPU tensors, which later pulls leave alone."""
    version_id: str
    run_id: str | None
    step: int | None
    bytes_read: int
    pull_seconds: float
    """What reading and installing it took, without the wait for it."""
    trainer_seconds: float | None
    """How long publishing it blocked the trainer's rank 0. None if it was pulled by id."""


class Prefetch:
    """A version that is being read in the background. The target is not touched until `install`."""

    def __init__(
        self, receiver: Receiver, fetch: Callable[[], Received[_Fetched]], deadline: Deadline, targets: Targets | None
    ) -> None:
        self._receiver, self._deadline, self._targets = receiver, deadline, targets
        self._outcome: list[Received[_Fetched] | Exception] = []
        # Python waits for other threads before it runs exit handlers, and this one may be waiting for a trainer.
        self._thread = threading.Thread(target=self._run, args=[fetch], name="mx-prefetch", daemon=True)
        self._thread.start()
        atexit.register(self.cancel)

    def _run(self, fetch: Callable[[], Received[_Fetched]]) -> None:
        try:
            self._outcome.append(fetch())
        except Exception as error:
            self._outcome.append(error)

    def _finish(self) -> Received[_Fetched] | Exception | None:
        self._thread.join()
        atexit.unregister(self.cancel)
        return self._outcome.pop() if self._outcome else None

    def done(self) -> bool:
        """Whether `install` would return, or raise, without waiting for the trainer."""
        return not self._thread.is_alive()

    def install(self) -> Weights:
        """Wait for the read, and swap the version in with one local copy. Raises what `pull` would."""
        outcome = self._finish()
        if outcome is None:
            raise MxError("this prefetch was already installed, or was dropped by a later call on its subscriber")
        if isinstance(outcome, Exception):
            raise outcome
        if self._targets and self._targets.moved():
            raise LayoutError("the target's tensors were replaced or moved after prefetch; pull again")
        return _install(self._receiver, outcome)

    def cancel(self) -> None:
        """Drop it, once a read that is under way has ended."""
        self._deadline.expire()
        self._finish()


class Subscriber:
    """Reads the versions of one model. Use each subscriber from one thread at a time.

    As a `follower` it counts for the trainer's `max_lag_steps` from its first pull until it is closed.
    """

    def __init__(
        self, model_name: str, server_url: str | None = None, *, timeout: float = 300.0, follower: bool = False
    ) -> None:
        self._receiver = Receiver(model_name, server_url, timeout, follower=follower)
        self.model_name, self.timeout = self._receiver.model_name, self._receiver.timeout
        self._prefetch: Prefetch | None = None

    @property
    def plans_made(self) -> int:
        """Stays the same from pull to pull while the trainer's layout and the target do."""
        return self._receiver.puller.plans_made

    def pull(
        self,
        *,
        into: Target | None = None,
        min_step: int | None = None,
        version_id: str | None = None,
        direct: bool = False,
        timeout: float | None = None,
    ) -> Weights:
        """Read the newest version, waiting for one of at least `min_step` if given; or read `version_id`.

        With `into`, only the slices that those tensors or DTensors hold are read, and they are changed only once all
        of them have arrived. `direct` saves the scratch copy that this takes, but an error may leave them mixed.
        `timeout` bounds the wait for a version, and then the read.
        """
        self._drop_prefetch()
        deadline = Deadline(self.timeout if timeout is None else timeout)
        return _install(self._receiver, self._receiver.one(self._reader(into, direct), deadline, min_step, version_id))

    def prefetch(
        self,
        *,
        into: Target | None = None,
        min_step: int | None = None,
        version_id: str | None = None,
        timeout: float | None = None,
    ) -> Prefetch:
        """Start a `pull` in the background, and return at once. The next call on this subscriber drops it."""
        self._drop_prefetch()
        receiver, targets = self._receiver, None if into is None else Targets(into)
        receiver.check_open()
        deadline = Deadline(self.timeout if timeout is None else timeout)

        gpu = next((tensor.device for tensor in targets.tensors.values() if tensor.is_cuda), None) if targets else None

        def fetch() -> Received[_Fetched]:
            if gpu:
                work_beside(gpu)
            received = receiver.one(lambda each: receiver.puller.fetch(each, targets), deadline, min_step, version_id)
            receiver.watcher.report(release_hold=True)
            return received

        self._prefetch = Prefetch(receiver, fetch, deadline, targets)
        return self._prefetch

    def follow(
        self, *, into: Target | None = None, direct: bool = False, timeout: float | None = None, until_end: bool = False
    ) -> Iterator[Weights]:
        """Yield the newest version, then each newer one, skipping those that pass while the caller is busy.

        It outlasts failed reads and trainer restarts. `timeout` bounds the wait for each version; by default it waits
        for ever. With `until_end` it stops after the last version of a run that closes.
        """
        self._drop_prefetch()
        wait = math.inf if timeout is None else timeout
        with closing(self._receiver.each(self._reader(into, direct), wait, until_end=until_end)) as versions:
            for received in versions:
                yield _install(self._receiver, received)
                del received  # So that its memory can serve again, once the caller has let go too.
                self._drop_prefetch()

    def _reader(self, into: Target | None, direct: bool) -> Callable[[Sources], _Fetched]:
        return lambda sources: self._receiver.puller.fetch(sources, None if into is None else Targets(into), direct)

    def _drop_prefetch(self) -> None:
        prefetch, self._prefetch = self._prefetch, None
        if prefetch:
            prefetch.cancel()

    def close(self) -> None:
        self._drop_prefetch()
        self._receiver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _install(receiver: Receiver, received: Received[_Fetched]) -> Weights:
    started, (plan, tensors) = time.perf_counter(), received.value
    plan.install()
    seconds = received.seconds + time.perf_counter() - started
    offer = receiver.watcher.installed(received.offer)
    return Weights(tensors, offer.version_id, offer.run_id, offer.step, plan.bytes_read, seconds, offer.trainer_seconds)
