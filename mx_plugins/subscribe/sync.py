"""Keeping stock vLLM servers on a model's newest version. Each server moves at its own pace."""

import logging
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from concurrent.futures import wait as wait_for_all
from contextlib import suppress
from typing import Literal, Self, get_args

from mx_plugins.config import clean_model_name, clean_setting
from mx_plugins.errors import ConfigError, MxError, PullError, WaitTimeout, describe
from mx_plugins.protocol import manifest
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.address import server_address
from mx_plugins.protocol.control import CALL_TIMEOUT, HEARTBEAT, Control
from mx_plugins.protocol.rpc import RpcError
from mx_plugins.protocol.timing import LONG_POLL, Deadline, Heartbeat
from mx_plugins.subscribe.vllm import VllmError, VllmServer, clean_url
from mx_plugins.subscribe.watcher import Offer, Watcher

logger = logging.getLogger(__name__)

PauseMode = Literal["wait", "abort", "keep"]
_PAUSED_WAIT = 30.0
"""The longest that a paused server waits for the trainer to have a READY version."""
_ATTEMPTS = 3
"""In one `sync`, for a server that an update has left mixed."""


class _Follower:
    """One server, as a follower of the model."""

    def __init__(self, url: str, model_name: str, address: str, pause_mode: PauseMode, timeout: float) -> None:
        self.server = VllmServer(url, model_name, address)
        self._control = Control(address, model_name, pb.GENERATOR, f"vllm {url}")
        self.watcher = Watcher(self._control)
        self._pause_mode, self._timeout = pause_mode, timeout
        self.version_id: str | None = None
        self.step: int | None = None
        self._error: MxError | None = None
        self._checked_run: str | None = None
        self._owes_resume, self._failures = False, 0

    @property
    def error(self) -> MxError | None:
        return self._error

    @error.setter
    def error(self, error: MxError | None) -> None:
        self._error, self.watcher.error = error, str(error or "")

    def close(self) -> None:
        try:
            self._resume()
        except MxError as error:
            logger.warning("%s. It is still paused", error)
        self.watcher.stop_following()
        for part in (self.watcher, self._control, self.server):
            part.close()

    def get_ready(self, version_id: str) -> bool:
        """Check and initialise the server as need be, without pausing it. Returns whether it lacks this version."""
        deadline, run = Deadline(self._timeout), self.watcher.run_id or self._checked_run
        fresh = not self.server.is_as_we_left_it(Deadline(min(self._timeout, CALL_TIMEOUT)))
        if fresh:
            self.version_id = self.step = self._checked_run = None
        if self._checked_run != run:
            self.server.check(self._sample(version_id, deadline), deadline)
        if fresh:
            self.server.initialise(deadline)
        self._checked_run, self.watcher.following = run, True
        self._resume()
        return self.version_id != version_id

    def _sample(self, version_id: str, deadline: Deadline) -> manifest.Manifest:
        """The manifest of the largest slot of this version or, if the trainer has moved on, of a later one."""
        for _ in deadline.attempts():
            if shards := self._control.shards(version_id):
                with suppress(RpcError):
                    shard = max(shards, key=lambda shard: shard.total_bytes)
                    data = manifest.download(shard, CALL_TIMEOUT)
                    return manifest.decode(data, shard.manifest_digest, shard.manifest_endpoint)
            version_id = self.hold(None, deadline, LONG_POLL).version_id
        raise PullError(f"could not fetch a manifest of {version_id}")

    def hold(self, min_step: int | None, deadline: Deadline, seconds: float) -> Offer:
        offer = self.watcher.next(deadline, min_step=min_step, newer=False, hold=seconds)
        assert offer is not None
        return offer

    def update(self, min_step: int | None) -> None:
        """The pause may outlast many steps, so a version is chosen after it, and held until all workers have it."""
        installed = None
        try:
            self._owes_resume = True
            self.server.pause(self._pause_mode, Deadline(self._timeout))
            deadline = Deadline(self._timeout)
            before = self.server.prepare(deadline)
            offer = self.hold(min_step, Deadline(deadline.left(_PAUSED_WAIT)), self._timeout)
            if self._control.version(offer.version_id) is None:
                raise PullError(f"the control plane has lost {offer.version_id}")
            self.server.update(offer.version_id, before, deadline)
            self.version_id, self.step = offer.version_id, offer.step
            installed = offer
        finally:
            if self.server.mixed:
                self.version_id = self.step = None
            try:
                self._resume()
            finally:
                if installed:
                    self.watcher.installed(installed)
                else:
                    self.watcher.report(release_hold=True)

    def _resume(self) -> None:
        if self._owes_resume and not self.server.mixed:
            self.server.resume()
            self._owes_resume = False

    def fail(self, cause: Exception) -> None:
        """A server that is down or refused stops counting as a follower, so it cannot hold up the trainer."""
        error = cause if isinstance(cause, MxError) else VllmError(f"{self.server.url}: {describe(cause)}")
        self._failures = self._failures + 1 if self.error else 1
        if str(error) != str(self.error):
            logger.warning("%s%s", error, ". It stays paused until an update succeeds" * self.server.mixed)
        # A mixed one counts a little longer, so that a closing trainer still has a version to mend it with.
        self.error, self.watcher.following = error, self.server.mixed and self._failures < _ATTEMPTS
        self.watcher.report(release_hold=True)

    def follow(self, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                try:
                    behind = self.version_id is None or self.error is not None
                    offer = self.watcher.next(Deadline(LONG_POLL), min_step=None, newer=not behind, hold=0)
                except WaitTimeout as reason:
                    logger.debug("%s", reason)
                    self._resume()
                    if self.version_id is not None:  # Nothing new, but it may have restarted.
                        self.get_ready(self.version_id)
                    continue
                if offer and self.get_ready(offer.version_id):
                    self.update(None)
                    logger.info("%s is at step %s", self.server.url, self.step)
                self.error = None
            except Exception as error:  # One server's odd answer must not stop the others.
                self.fail(error)
                stop.wait(1.0)


class VllmSync:
    """Updates the vLLM servers at `urls`. `timeout` bounds each server's pause, and then its update."""

    def __init__(
        self,
        model_name: str,
        urls: str | Iterable[str],
        server_url: str | None = None,
        *,
        pause_mode: PauseMode = "wait",
        timeout: float = 300.0,
    ) -> None:
        if pause_mode not in get_args(PauseMode):
            raise ConfigError(f"pause_mode must be one of {', '.join(get_args(PauseMode))}, not {pause_mode!r}")
        cleaned = dict.fromkeys(map(clean_url, [urls] if isinstance(urls, str) else urls))
        if not cleaned:
            raise ConfigError("give at least one vLLM server")
        self._timeout, name = clean_setting("timeout", timeout), clean_model_name(model_name)
        address = server_address(server_url)
        self._followers = [_Follower(url, name, address, pause_mode, self._timeout) for url in cleaned]
        self._pool = ThreadPoolExecutor(len(cleaned), "mx-sync")
        self._heartbeat = Heartbeat(self._beat, HEARTBEAT)

    @property
    def steps(self) -> dict[str, int | None]:
        """Each server's installed step; None if it is not known, or the server is mixed."""
        return {follower.server.url: follower.step for follower in self._followers}

    @property
    def errors(self) -> dict[str, MxError]:
        """Why each server's last attempt failed, if it did."""
        return {follower.server.url: follower.error for follower in self._followers if follower.error}

    def sync(self, min_step: int | None = None) -> dict[str, int | None]:
        """Wait for a version, of at least `min_step` if given, and install it everywhere. Returns `steps`.

        Raises `ConfigError`, before any server is paused, if one can never take it. Other failures go to `errors`.
        """

        def update(follower: _Follower) -> None:
            for attempt in range(_ATTEMPTS):
                try:
                    if attempt:
                        follower.get_ready(follower.hold(min_step, Deadline(_PAUSED_WAIT), 0).version_id)
                    follower.update(min_step)
                    follower.error = None
                    return
                except Exception as error:
                    follower.fail(error)
                    if not follower.server.mixed:
                        return

        list(self._pool.map(update, self._get_ready(min_step)))
        return self.steps

    def follow(self, stop: threading.Event | None = None) -> None:
        """Keep every server on the newest version, across runs and restarts, until `stop` is set."""
        stop, told = stop or threading.Event(), False
        while not stop.is_set():
            try:
                self._get_ready(None, LONG_POLL)
                break
            except WaitTimeout as reason:
                logger.log(logging.DEBUG if told else logging.INFO, "Still waiting: %s", reason)
                told = True
        try:
            for done in as_completed(self._pool.submit(follower.follow, stop) for follower in self._followers):
                done.result()
        finally:
            stop.set()

    def _get_ready(self, min_step: int | None, wait: float | None = None) -> Sequence[_Follower]:
        """The servers that lack the newest version, and can take it."""

        def lacks(follower: _Follower) -> bool:
            offer = follower.watcher.next(Deadline(wait or self._timeout), min_step=min_step, newer=False, hold=0)
            try:
                follower.error = None
                return offer is not None and follower.get_ready(offer.version_id)
            except ConfigError:
                raise
            except Exception as error:
                follower.fail(error)
                follower.version_id = follower.step = None
                return False

        jobs = [self._pool.submit(lacks, follower) for follower in self._followers]
        wait_for_all(jobs)
        return [follower for follower, job in zip(self._followers, jobs, strict=True) if job.result()]

    def _beat(self) -> None:
        for follower in self._followers:
            if follower.watcher.following:
                follower.watcher.report(release_hold=False)

    def close(self) -> None:
        """Lets updates that are under way finish."""
        self._pool.shutdown()
        self._heartbeat.stop()
        for follower in self._followers:
            follower.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
