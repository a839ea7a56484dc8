"""Finding versions, and holding each under a lease while it is read. What reading means is the caller's business."""

import logging
import math
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from mx_plugins.config import clean_model_name, clean_setting
from mx_plugins.errors import ConfigError, MxError, PullError, WaitTimeout, describe
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol import runs
from mx_plugins.protocol.address import local_host, server_address
from mx_plugins.protocol.control import CALL_TIMEOUT, HEARTBEAT, LEASE_TTL, Control
from mx_plugins.protocol.rpc import RpcError
from mx_plugins.protocol.timing import Deadline, Heartbeat
from mx_plugins.subscribe.lease import Lease
from mx_plugins.subscribe.puller import Puller
from mx_plugins.subscribe.sources import Sources
from mx_plugins.subscribe.watcher import Offer, Watcher

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Received(NamedTuple, Generic[T]):
    """What was read of a version, and is proved whole."""

    offer: Offer
    value: T
    seconds: float


class RetiredError(PullError):
    """The version was retired before it could be leased."""


class Receiver:
    def __init__(self, model_name: str, server_url: str | None, timeout: float, *, follower: bool = False) -> None:
        self.model_name, self.timeout = clean_model_name(model_name), clean_setting("timeout", timeout)
        address = server_address(server_url)
        self.puller = Puller(local_host(address))
        self._control = Control(address, self.model_name, pb.GENERATOR, "reader")
        self.watcher = Watcher(self._control)
        self._follower = self.watcher.following = follower
        self._lease = Lease(self._control, math.ceil(min(max(self.timeout, 3), LEASE_TTL)))
        self._closed = False
        self._heartbeat = Heartbeat(self._beat, min(HEARTBEAT, self._lease.seconds / 6))

    def one(
        self,
        read: Callable[[Sources], T],
        deadline: Deadline,
        min_step: int | None = None,
        version_id: str | None = None,
    ) -> Received[T]:
        """The newest version, or the one named. The deadline bounds the wait, and its length then the read."""
        if version_id is not None and min_step is not None:
            raise ConfigError("give min_step or version_id, not both")
        self.check_open()
        timeout = max(deadline.seconds, 1.0)
        if version_id is not None:
            return self._read(self._wait_for(version_id, deadline), read, timeout)
        while True:
            offer = self.watcher.next(deadline, min_step=min_step, newer=False)
            assert offer is not None
            try:
                return self._read(offer, read, timeout)
            except RetiredError:
                if not deadline.left():
                    raise
                time.sleep(deadline.left(0.05))

    def each(
        self, read: Callable[[Sources], T], timeout: float, *, until_end: bool
    ) -> Generator[Received[T], None, None]:
        """Every version that is newer than the one last reported as installed, through failures and restarts."""
        self.check_open()
        watcher, newer, deadline, warned = self.watcher, False, Deadline(timeout), False
        watcher.following, watcher.ended_run = True, None
        try:
            while offer := watcher.next(deadline, min_step=None, newer=newer, until_end=until_end):
                try:
                    received = self._read(offer, read, self.timeout)
                except PullError as error:
                    if self.puller.wrote_targets or not deadline.left():
                        raise
                    logger.log(logging.DEBUG if warned else logging.WARNING, "Will try again: %s", error)
                    time.sleep(deadline.left(1.0 if warned else 0.05))
                    warned = True
                    continue
                yield received
                del received
                self.check_open()
                newer, deadline, warned = True, Deadline(timeout), False
        finally:
            if watcher.following and not self._follower:
                watcher.stop_following()

    def _wait_for(self, version_id: str, deadline: Deadline) -> Offer:
        for _ in deadline.attempts():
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
                key = runs.Key.of(version)
                return Offer(version_id, key.run_id, key.step) if key else Offer(version_id)
            obstacle = "its trainer ranks have not all staged it"
        raise WaitTimeout(f"waited {deadline.seconds:g} s for {version_id}: {obstacle}")

    def _read(self, offer: Offer, read: Callable[[Sources], T], timeout: float) -> Received[T]:
        started, self.puller.wrote_targets = time.perf_counter(), False
        try:
            return Received(offer, self._read_leased(offer, read, timeout), time.perf_counter() - started)
        except BaseException as error:
            with suppress(RpcError):
                self._lease.release(1.0)
            self.watcher.error = describe(error) if isinstance(error, Exception) else "interrupted"
            self.watcher.report(release_hold=True)
            if isinstance(error, PullError | RpcError) and self.puller.wrote_targets:
                raise PullError(
                    f"{error}. With direct=True the target is now mixed: pull again before using it"
                ) from None
            if isinstance(error, RpcError):
                raise PullError(str(error)) from None
            raise

    def _read_leased(self, offer: Offer, read: Callable[[Sources], T], timeout: float) -> T:
        control, uid, brief = self._control, offer.version_id, min(timeout, CALL_TIMEOUT)
        version = self._lease.take(uid, brief) and control.version(uid, brief)
        if not version:
            raise RetiredError(f"{uid} has been retired; only a run's newest version is sure to be kept")
        sources = Sources(version, control.shards(uid, brief), control.worker_id, timeout)
        value = read(sources)
        self.puller.confirm(sources)
        whole = self._lease.release(brief)
        if whole and runs.Key.of(version) is None:  # An orchestrator may use an id again after a restart.
            whole = (control.version(uid, brief) or pb.Version()).created_at_unix_ms == version.created_at_unix_ms
        if not whole:
            raise PullError(f"the lease on {uid} ran out during the read, so the bytes read cannot be trusted")
        return value

    def _beat(self) -> None:
        try:
            self._lease.renew()
        finally:
            if self.watcher.following:
                self.watcher.report(release_hold=False)

    def check_open(self) -> None:
        if self._closed:
            raise MxError("this subscriber is closed")

    def close(self) -> None:
        self._closed = True
        self._control.close()
        self._heartbeat.stop()
        if self.watcher.following:
            self.watcher.stop_following()
        self.watcher.close()
        self.puller.close()
