"""The subscriber: any process's way to get a trainer's weights."""

import time
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import Self

import torch

from mx_plugins.arguments import clean
from mx_plugins.errors import LayoutError, MxError
from mx_plugins.layout.box import Shape
from mx_plugins.subscribe.landing import Streams, current_streams
from mx_plugins.subscribe.receiver import Received, Receiver, Request
from mx_plugins.subscribe.session import Arrived, Session
from mx_plugins.subscribe.targets import Target, Targets
from mx_plugins.subscribe.worker import Job


@dataclass(frozen=True)
class Weights:
    """One whole version."""

    tensors: Mapping[str, torch.Tensor] = field(repr=False)
    """The caller's own with `into=`; otherwise new CPU tensors, which later pulls leave alone."""
    version_id: str
    run_id: str | None
    """Changes when the trainer restarts. None, like `step`, for a version that ModelExpress's own trainer made."""
    step: int | None
    bytes_read: int
    """From the trainer. With a delta it is that delta's size."""
    pull_seconds: float
    """What reading and installing it took, without the wait for it."""
    trainer_seconds: float | None
    """How long publishing it blocked the trainer's rank 0. None if it was pulled by id."""
    bytes_saved: int = 0
    """How many more bytes it would have taken without deltas."""
    changed_share: float | None = None
    """The share of this reader's values that deltas changed. None if it was read in full."""
    checkpoint: bool = False
    """True if the trainer saved this step. Only `follow(checkpoints=True)` is sure to know: any other call may get a
    step before it is saved."""
    missed_checkpoints: tuple[int, ...] = ()
    """Under `follow(checkpoints=True)`: the steps of the checkpoints that were missed since the last one it yielded."""


class Prefetch:
    """A version that is being read in the background. The target is not touched until `install`."""

    def __init__(self, receiver: Receiver, job: Job[Received[Arrived]], targets: Targets | None) -> None:
        self._receiver = receiver
        self._job: Job[Received[Arrived]] | None = job
        self._targets = targets

    def done(self) -> bool:
        """Whether `install` would return, or raise, without waiting for the trainer."""
        job = self._job
        return job is None or job.done

    def install(self) -> Weights:
        """Wait for the read, and swap the version in with one local copy. Raises what `pull` would."""
        job = self._job
        if job is not None:
            self._receiver.wait(job)
        if job is None or self._job is None:
            raise MxError("this prefetch was already installed, or was dropped by a later call on its subscriber")
        self._job = None
        received = job.take()
        if self._targets and self._targets.moved():
            raise LayoutError("the target's tensors were replaced or moved after prefetch; pull again")
        streams = current_streams()
        return self._receiver.install(received, lambda received: _install(received, streams))

    def cancel(self) -> None:
        """Drop it. The target stays as it is."""
        job = self._job
        if job is not None:
            job.cancel()
        self._job = None


class Subscriber:
    """Reads the versions of one model. Use it from one thread at a time, except that any thread may close it.

    Args:
        model_name: As the trainer gave it.
        server_url: The control plane's `host:port`. By default it is found as the trainer finds it.
        timeout: The default for each wait and each read, in seconds.
        follower: Count for the trainer's `max_lag_steps` from the first pull until this is closed.
    """

    def __init__(
        self, model_name: str, server_url: str | None = None, *, timeout: float = 300.0, follower: bool = False
    ) -> None:
        self._receiver = Receiver(model_name, server_url, timeout, follower=follower)
        self._prefetch: Prefetch | None = None
        self.model_name = self._receiver.model_name
        self.timeout = self._receiver.timeout

    @property
    def plans_made(self) -> int:
        """Stays the same from pull to pull while the trainer's layout and the target do."""
        return self._receiver.plans_made

    def describe(
        self, *, min_step: int | None = None, version_id: str | None = None, timeout: float | None = None
    ) -> dict[str, tuple[Shape, torch.dtype]]:
        """The shape and dtype of each tensor of the newest version, without reading any. The arguments are `pull`'s."""
        request = self._receiver.request(min_step, version_id, timeout)
        self._drop_prefetch()
        return self._receiver.peek(request, lambda session: dict(session.catalog().specs))

    def pull(
        self,
        *,
        into: Target | None = None,
        min_step: int | None = None,
        version_id: str | None = None,
        direct: bool = False,
        timeout: float | None = None,
    ) -> Weights:
        """Read the newest version.

        Args:
            into: A module, a state dict or a list of `Slice`s to fill. Only what it holds is read, and it is changed
                only once all of that has arrived. Without it, the version comes as new CPU tensors.
            min_step: Wait for this step or a later one.
            version_id: Read this version, and not the newest.
            direct: Read straight into `into`. That saves a copy, but an error may leave the target mixed.
            timeout: Seconds for the wait, and then for the read. By default, the subscriber's.

        Raises:
            WaitTimeout: No such version came in time.
            PullError: The version could not be read.
            LayoutError: The target does not match the version, or cannot hold its values.
        """
        request = self._receiver.request(min_step, version_id, timeout)
        return self._pull(request, into, clean("direct", direct, bool))

    def prefetch(
        self,
        *,
        into: Target | None = None,
        min_step: int | None = None,
        version_id: str | None = None,
        timeout: float | None = None,
    ) -> Prefetch:
        """Start a `pull` in the background, and return at once. The next call on this subscriber drops it.

        The arguments are `pull`'s.
        """
        request = self._receiver.request(min_step, version_id, timeout)
        self._drop_prefetch()
        targets = None if into is None else Targets(into)
        job = self._receiver.fetch_job(request, lambda session: session.read(targets, last=True))
        prefetch = Prefetch(self._receiver, job, targets)
        self._prefetch = prefetch  # First, so that no interrupt leaves a job that nothing can drop.
        self._receiver.start(job)
        return prefetch

    def follow(
        self,
        *,
        into: Target | None = None,
        direct: bool = False,
        timeout: float | None = None,
        until_end: bool = False,
        checkpoints: bool = False,
    ) -> Generator[Weights, None, None]:
        """Yield the newest version, then each newer one, skipping those that pass while the caller is busy.

        It outlasts failed reads and trainer restarts, and ends when the subscriber is closed.

        Args:
            into: As for `pull`.
            direct: As for `pull`.
            timeout: Seconds to wait for each version. By default it waits for ever.
            until_end: Stop after the last version of a run that closes, and do not wait for the next run.
            checkpoints: Yield every checkpoint, in order, and then the final weights. The trainer keeps each until it
                is read, and waits up to its own `timeout` for that if it needs the buffer. One that is missed all the
                same is logged, and named in the next `Weights.missed_checkpoints`.

        Raises:
            ConfigError: Checkpoints are asked for, and the job publishes none.
        """
        direct = clean("direct", direct, bool)
        return self._receiver.follow(lambda request: self._pull(request, into, direct), timeout, until_end, checkpoints)

    def _pull(self, request: Request, into: Target | None, direct: bool) -> Weights:
        self._drop_prefetch()
        streams = current_streams()

        def read(session: Session) -> Arrived:
            targets = None if into is None else session.targets(into)
            return session.read(targets, direct=direct, streams=streams, last=True)

        return self._receiver.pull(request, read, lambda received: _install(received, streams))

    def _drop_prefetch(self) -> None:
        prefetch = self._prefetch
        if prefetch is not None:
            prefetch.cancel()
        self._prefetch = None

    def close(self) -> None:
        """Stop following, and free the connections and the scratch memory. A call in another thread is ended."""
        self._receiver.close()
        self._drop_prefetch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _install(received: Received[Arrived], streams: Streams) -> Weights:
    started = time.perf_counter()
    landing = received.value.landing
    landing.wait_for(streams)
    landing.install()
    offer = received.offer
    return Weights(
        tensors=received.value.tensors,
        version_id=offer.version_id,
        run_id=offer.run_id,
        step=offer.step,
        bytes_read=received.traffic.bytes_read,
        pull_seconds=received.seconds + time.perf_counter() - started,
        trainer_seconds=offer.trainer_seconds,
        bytes_saved=received.traffic.bytes_saved,
        changed_share=received.traffic.changed_share,
        checkpoint=offer.checkpoint > 0,
        missed_checkpoints=offer.missed or (),
    )
