"""One remote server's update loop, on a thread where no signal handler can cut an update short."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from mx_plugins.errors import ConfigError, MxError, WaitTimeout, describe
from mx_plugins.protocol.timing import Deadline
from mx_plugins.serving.remote import RemoteServer
from mx_plugins.serving.server import Version
from mx_plugins.serving.settings import ServerSettings
from mx_plugins.serving.stock_server import Reconnecting
from mx_plugins.serving.turns import Turns
from mx_plugins.serving.updater import MEND_ATTEMPTS, Updater
from mx_plugins.subscribe.worker import Cancelled, Job, Worker

T = TypeVar("T")

_LOOK_SECONDS = 0.5
"""A wait for a version is cut into looks of this length, so that it can be cancelled."""
_RECONNECT_SECONDS = 150.0
"""A little more than gRPC's longest pause between two attempts to connect."""


class ServerFollower:
    """Runs one server's `Updater`. The methods that take a job are work for `worker`."""

    def __init__(self, server: RemoteServer, settings: ServerSettings, turns: Turns) -> None:
        self.url = server.url
        self._server = server
        self._timeout = settings.timeout
        self._updater = Updater(server, settings, counted=True, turns=turns)
        self.worker = Worker("mx-sync", self._finish, exit_seconds=2 * settings.timeout)

    @property
    def step(self) -> int | None:
        version = self._server.version
        return version.step if version else None

    @property
    def error(self) -> MxError | None:
        """Why the last attempt failed, if it did."""
        error = self._updater.error
        if error is None or (isinstance(error, MxError) and type(error) is not MxError):
            return error
        return self._server.error_type(describe(error))

    def get_ready(self, job: Job[Any], min_step: int | None) -> bool:
        """Wait for a version, and return whether the server can take it. Raises if it is set up wrongly."""
        self._server.leaves_sleepers = False
        for _ in job.attempts(Deadline(min(self._timeout, _RECONNECT_SECONDS)), longest_pause=1.0):
            failure = self._check(job, min_step, self._timeout)
            if not isinstance(failure, Reconnecting):
                return failure is None
            job.sleep(_LOOK_SECONDS)
        return False

    def catch_up(self, job: Job[Any], min_step: int | None) -> None:
        """Install the newest version, unless the server has it. One that is left mixed is tried again."""
        for _ in range(MEND_ATTEMPTS):
            try:
                self._await_version(job, self._timeout, lambda: self._update(min_step))
                return
            except Cancelled:
                raise
            except Exception as error:
                self._updater.note_failure(error)
                if not self._updater.mixed:
                    return

    def check_before_following(self, job: Job[Any]) -> None:
        """Wait for a first version, and raise if the server is set up wrongly."""
        self._server.leaves_sleepers = True
        self._check(job, None, math.inf)

    def follow(self, job: Job[Any]) -> None:
        """Install each new version, until the job is cancelled."""
        self._updater.follow(stop=lambda: _is_cancelled(job))

    def _check(self, job: Job[Any], min_step: int | None, wait: float) -> Exception | None:
        """Returns why the server cannot take the newest version, if that may change."""
        version: Version = self._await_version(job, wait, lambda: self._updater.newest(min_step, _LOOK_SECONDS))
        job.begin_wait(f"the server at {self.url} to answer")
        try:
            self._updater.check(version)
        except Exception as error:
            self._updater.note_failure(error)
            if isinstance(error, ConfigError):
                raise
            return error
        return None

    def _update(self, min_step: int | None) -> None:
        self._updater.newest(min_step, _LOOK_SECONDS)
        self._updater.update(min_step, timeout=0.0)

    def _await_version(self, job: Job[Any], seconds: float, look: Callable[[], T]) -> T:
        """Call `look` until it raises no `WaitTimeout`."""
        deadline = Deadline(seconds)
        job.begin_wait(f"the server at {self.url} to take a version")
        while True:
            job.check()
            try:
                return look()
            except WaitTimeout as reason:
                job.waiting_for = str(reason).partition(" s for ")[2]
                if not deadline.left():
                    raise WaitTimeout(f"waited {seconds:g} s for {job.waiting_for}") from None

    def _finish(self) -> None:
        self._server.close()
        self._updater.close()


def _is_cancelled(job: Job[Any]) -> bool:
    with suppress(Cancelled):
        job.check()
        return False
    return True
