"""Finding versions, and reading each in a session, through failures and restarts."""

import logging
import math
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from mx_plugins.arguments import MinStep, Seconds, Timeout, clean
from mx_plugins.config import clean_model_name
from mx_plugins.errors import ConfigError, MxError, PullError, WaitTimeout, describe
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.address import local_host, server_address
from mx_plugins.protocol.control import CALL_TIMEOUT, HEARTBEAT, LEASE_TTL, Control
from mx_plugins.protocol.rpc import RpcError
from mx_plugins.protocol.timing import Deadline, Heartbeat
from mx_plugins.subscribe.delta_fetch import Base
from mx_plugins.subscribe.lease import Lease
from mx_plugins.subscribe.peers import Peers
from mx_plugins.subscribe.run_client import Offer, RunClient
from mx_plugins.subscribe.session import DIRECT_GRACE, RetiredError, Session
from mx_plugins.subscribe.traffic import Traffic
from mx_plugins.subscribe.worker import Cancelled, Job, Worker

logger = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

_SHORTEST_LEASE = 3


@dataclass(frozen=True)
class Request:
    """Which version to read."""

    wait_seconds: float
    read_seconds: float
    min_step: int | None = None
    version_id: str | None = None
    following: bool = False
    """Failed reads are tried again, and the trainer counts this reader."""
    newer: bool = False
    """Not the version that was last installed."""
    until_end: bool = False
    checkpoints: bool = False
    """The next checkpoint, and not the newest version."""
    offer: Offer | None = None
    """A READY version that someone else has found, and has rank 0 hold. Rank 0 hears nothing of this reader."""


@dataclass(frozen=True)
class Received(Generic[T]):
    """What was read of a version, and is proved whole."""

    offer: Offer
    value: T
    seconds: float
    traffic: Traffic
    snapshot: Base | None
    """What a later delta may start from."""


class _RunEnded(Exception):
    """A follower that asked to stop with the run has had its last version."""


class _MixedError(PullError):
    """A direct read failed after it had begun to write."""


class Receiver:
    """The reading side of one model. Its state belongs to its thread, where `read` and `install` are called too.

    Args:
        model_name: As the trainer gave it.
        server_url: The control plane's address.
        timeout: The default for each wait and each read, in seconds.
        follower: Count for the trainer's `max_lag_steps` from the first read until `close`.
    """

    def __init__(self, model_name: str, server_url: str | None, timeout: float, *, follower: bool = False) -> None:
        self.model_name = clean_model_name(model_name)
        self.timeout: float = clean("timeout", timeout, Timeout)
        self._follower: bool = clean("follower", follower, bool)
        address = server_address(server_url)
        self._peers = Peers(local_host(address))
        self._control = Control(address, self.model_name, pb.GENERATOR, "reader")
        self._run = RunClient(self._control, following=self._follower)
        self._lease = Lease(self._control, math.ceil(min(max(self.timeout, _SHORTEST_LEASE), LEASE_TTL)))
        self._heartbeat = Heartbeat(self._beat, min(HEARTBEAT, self._lease.seconds / 6))
        self._worker = Worker("mx-reader", self._finish, exit_seconds=CALL_TIMEOUT)

    # For the caller's thread.

    @property
    def plans_made(self) -> int:
        return self._peers.plans_made

    def request(
        self, min_step: int | None = None, version_id: str | None = None, timeout: float | None = None
    ) -> Request:
        """A request for one version, from arguments as a user gave them."""
        min_step = clean("min_step", min_step, MinStep | None)
        version_id = clean("version_id", version_id, str | None)
        if version_id is not None and min_step is not None:
            raise ConfigError("give min_step or version_id, not both")
        given = clean("timeout", timeout, Seconds | None)
        seconds = self.timeout if given is None else given
        return Request(seconds, max(seconds, 1.0), min_step, version_id)

    def pull(self, request: Request, read: Callable[[Session], T], install: Callable[[Received[T]], R]) -> R:
        """Read a version, install it, and tell the trainer. No interrupt stops `install` halfway."""
        return self._call(lambda job: self._install(job, self._receive(job, request, read), install))

    def peek(self, request: Request, read: Callable[[Session], T]) -> T:
        """Read a version without counting as having installed it."""
        return self._call(lambda job: self._fetch(job, request, read)).value

    def start(self, job: Job[Received[T]]) -> None:
        """Begin a job from `fetch_job` in the background."""
        self._check_usable()
        self._worker.submit(job)

    def fetch_job(self, request: Request, read: Callable[[Session], T]) -> Job[Received[T]]:
        return Job(lambda job: self._fetch(job, request, read))

    def wait(self, job: Job[Any]) -> None:
        self._check_usable()
        self._worker.wait(job)

    def install(self, received: Received[T], install: Callable[[Received[T]], R]) -> R:
        """The second half of `pull`, for what a job from `fetch_job` returned."""
        return self._call(lambda job: self._install(job, received, install))

    def follow(
        self,
        pull: Callable[[Request], R],
        timeout: float | None = None,
        until_end: bool = False,
        checkpoints: bool = False,
    ) -> Generator[R, None, None]:
        """Call `pull` for the newest version and then for each newer one, or for each checkpoint, until closed."""
        seconds = clean("timeout", timeout, Seconds | None)
        request = Request(
            wait_seconds=math.inf if seconds is None else seconds,
            read_seconds=self.timeout,
            following=True,
            until_end=clean("until_end", until_end, bool),
            checkpoints=clean("checkpoints", checkpoints, bool),
        )
        self._check_usable()
        return self._follow(pull, request)

    def _follow(self, pull: Callable[[Request], R], request: Request) -> Generator[R, None, None]:
        try:
            while not self._worker.stopping:
                yield self._handing_over(pull(request))
                request = replace(request, newer=True)
        except _RunEnded:
            return
        except MxError as error:
            if not self._worker.stopping or isinstance(error, _MixedError):
                raise
        finally:
            if not self._follower:
                # It does not wait: the garbage collector may end a generator on any thread.
                self._worker.submit(Job(lambda _: self._run.stop_following()))

    def _handing_over(self, result: R) -> R:
        """A checkpoint whose call is interrupted before this is named as missed."""
        self._run.checkpoints.note_yielded()
        return result

    def _call(self, work: Callable[[Job[T]], T]) -> T:
        self._check_usable()
        try:
            return self._worker.run(work)
        except Cancelled:
            self._check_usable()
            raise

    def _check_usable(self) -> None:
        if self._worker.inherited:
            raise MxError("this subscriber belongs to the process that this one was forked from; make a new one here")
        if self._worker.stopping:
            raise MxError("this subscriber is closed")

    def close(self) -> None:
        """Any thread may call it. In a forked child it does nothing."""
        if self._worker.inherited:
            return
        self._worker.stop()
        if not self._worker.join(DIRECT_GRACE + 1.0):
            self._control.close()  # Ends a call to a control plane that hangs.
            self._worker.join(self._worker.exit_seconds)

    # For the receiver's own threads.

    def _fetch(self, job: Job[Any], request: Request, read: Callable[[Session], T]) -> Received[T]:
        received = self._receive(job, request, read)
        self._run.release_hold()
        return received

    def _install(self, job: Job[Any], received: Received[T], install: Callable[[Received[T]], R]) -> R:
        try:
            job.commit()
            job.begin_wait(f"{received.offer.version_id} to be installed")
            result = install(received)
        except Exception as error:
            self._run.failed(describe(error))
            raise
        self._run.traffic = received.traffic
        self._run.installed(received.offer)
        return result

    def _receive(self, job: Job[Any], request: Request, read: Callable[[Session], T]) -> Received[T]:
        deadline = Deadline(request.wait_seconds)
        if request.offer is not None:
            return self._read(job, request.offer, request, read)
        if request.version_id is not None:
            return self._read(job, self._wait_until_staged(job, request.version_id, deadline), request, read)
        if request.following:
            self._run.follows_checkpoints = request.checkpoints
            self._run.following = True
            if not request.newer:
                self._run.ended = False
        failures = 0
        while True:
            offer = self._run.next(
                job,
                deadline,
                min_step=request.min_step,
                newer=request.newer,
                until_end=request.until_end,
                checkpoint=request.checkpoints,
            )
            if offer is None:
                raise _RunEnded
            try:
                return self._read(job, offer, request, read)
            except PullError as error:
                worth_retrying = request.following or isinstance(error, RetiredError)
                if not worth_retrying or isinstance(error, _MixedError) or not deadline.left():
                    raise
                failures += 1
                level = logging.WARNING if request.following and failures == 1 else logging.DEBUG
                logger.log(level, "Will try again: %s", error)
            job.sleep(deadline.left(min(0.025 * 2 ** min(failures, 6), 1.0)))

    def _wait_until_staged(self, job: Job[Any], version_id: str, deadline: Deadline) -> Offer:
        obstacle = f"the control plane at {self._control.address} has not answered"
        job.begin_wait(version_id)
        for _ in job.attempts(deadline, longest_pause=0.05):
            job.waiting_for = f"{version_id}: {obstacle}"
            try:
                version = self._control.version(version_id, max(deadline.left(CALL_TIMEOUT), 0.5))
            except RpcError as error:
                obstacle = str(error)
                continue
            if version is None:
                raise PullError(f"the control plane at {self._control.address} has no version {version_id!r}")
            if problem := self._control.unusable(version):
                raise PullError(problem)
            if version.state != pb.STAGING:
                return Offer(version_id)
            obstacle = "its trainer ranks have not all staged it"
        raise WaitTimeout(f"waited {deadline.seconds:g} s for {version_id}: {obstacle}")

    def _read(self, job: Job[Any], offer: Offer, request: Request, read: Callable[[Session], T]) -> Received[T]:
        started = time.perf_counter()
        session = Session(job, offer, request.read_seconds, self._control, self._lease, self._peers)
        try:
            session.open()
            value = read(session)
            session.finish()
        except BaseException as error:
            session.abort()
            self._run.failed(describe(error))
            if session.wrote_target and isinstance(error, Exception):
                raise _MixedError(
                    f"{describe(error)}. With direct=True the target is now mixed: pull again before using it"
                ) from None
            if isinstance(error, RpcError):
                raise PullError(str(error)) from None
            raise
        return Received(
            session.offer, value, time.perf_counter() - started, session.deltas.traffic, session.deltas.snapshot
        )

    def _beat(self) -> None:
        try:
            self._lease.renew()
        finally:
            self._run.keep_alive()

    def _finish(self) -> None:
        self._control.close()
        self._heartbeat.stop()
        self._run.close()
        self._peers.disconnect()
