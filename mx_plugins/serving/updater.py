"""The update loop: choose a version, have every worker prove and read it, and only then pause for the swap."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

from mx_plugins.errors import LayoutError, MxError, PullError, WaitTimeout, describe, listing
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.address import server_address
from mx_plugins.protocol.control import CALL_TIMEOUT, HEARTBEAT, Control
from mx_plugins.protocol.timing import Deadline, Heartbeat
from mx_plugins.serving.server import Answer, Server, State, Version, raise_faults
from mx_plugins.serving.settings import ServerSettings
from mx_plugins.serving.turns import Turns
from mx_plugins.subscribe.run_client import Offer, RunClient
from mx_plugins.subscribe.traffic import Traffic
from mx_plugins.subscribe.worker import Cancelled, Job, Worker

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 2.0
"""How long one wait for a version lasts. Between two, the server is asked how it stands."""
_ASLEEP_SECONDS = 0.1
_REMINDER_SECONDS = 60.0
_PAUSED_SECONDS = 30.0
"""The longest that a paused server waits for a live trainer to have a READY version."""
MEND_ATTEMPTS = 3
"""For so many attempts a trainer waits for a remote server that is mixed, and so keeps a version to mend it with."""
_READ_ATTEMPTS = 30
"""And for so many, about a second apart, for one that cannot read yet."""


@dataclass(frozen=True)
class Update:
    """The version that a server now holds."""

    version_id: str
    run_id: str
    """Changes when the trainer restarts."""
    step: int
    bytes_read: int
    """By all workers together. It is 0, like `pause_seconds`, if the server already had this version."""
    pause_seconds: float


class _Asleep(MxError):
    """The server may not be touched until someone wakes it."""

    def __init__(self) -> None:
        super().__init__('the server is asleep; wake its weights first, as with wake_up(tags=["weights"])')


class Updater:
    """Keeps one server current, as one follower of the trainer. Use it from one thread; any thread may close it.

    Args:
        server: The engine's hooks.
        settings: The server's.
        counted: Whether it counts for the trainer's `max_lag_steps`.
        turns: Shared among servers that may not all pause at once.
    """

    def __init__(self, server: Server, settings: ServerSettings, *, counted: bool, turns: Turns | None = None) -> None:
        self.mixed = False
        """A swap has failed halfway, and the server stays paused until one succeeds."""
        self.error: Exception | None = None
        """What `note_failure` was last told, unless the server has since been found current."""
        self._failures = 0
        self._log_prefix = f"{server.name}: " if server.remote else ""
        self._server = server
        self._settings = settings
        self._turns = turns or Turns()
        self._told_to_stop: Callable[[], bool] = lambda: False
        self._counted = counted and server.reports
        self._control = Control(server_address(settings.server_url), settings.model_name, pb.GENERATOR, server.name)
        self._run = RunClient(self._control)
        self._heartbeat = Heartbeat(self._run.keep_alive, HEARTBEAT)
        self._worker = Worker("mx-updater", self._finish, exit_seconds=CALL_TIMEOUT)
        self._reported: Version | None = None
        self._prefetched: Version | None = None
        self._refused: Version | None = None
        self._skipped: list[str] = []
        self._notice = ""
        self._notice_due = -math.inf

    def update(self, min_step: int | None = None, timeout: float = math.inf) -> Update:
        """Install the newest version, unless the server has it. Versions that cannot be read are waited out.

        Args:
            min_step: Wait for this step or a later one.
            timeout: Seconds for that wait.

        Raises:
            WaitTimeout: No such version came in time.
            LayoutError: The version does not fit the model.
            PullError: Reads failed until the time was up.
            MxError: The server is asleep, or the swap failed.
        """
        deadline = Deadline(timeout)
        failure: PullError | None = None

        def pick() -> Version | None:
            if failure and not deadline.left():
                raise failure
            try:
                return self._next(deadline.left(_LOOK_SECONDS), min_step, newer=False)
            except WaitTimeout as reason:
                cause = str(reason).partition(" s for ")[2]
                if not deadline.left():
                    raise failure or WaitTimeout(f"waited {timeout:g} s for {cause}") from None
                self._tell(f"Waiting for {cause}", remind=True)
                return None

        self._run.following = self._counted
        while True:
            state = self._state()
            if state.asleep:
                raise _Asleep
            version = self._server.choose(pick)
            if version is None:
                continue
            if version == state.version and not self.mixed:
                self._report(version)
                return Update(version.version_id, version.run_id, version.step, 0, 0.0)
            try:
                return self._move_to(version)
            except PullError as error:
                failure = error
                self._tell(f"Will try again: {error}")
                self._sleep(0.1)

    def newest(self, min_step: int | None, seconds: float) -> Version:
        """Wait for a READY version, or raise `WaitTimeout`. Rank 0 keeps it until `check` or `update` has ended."""
        self._run.following = self._counted
        return self._next(seconds, min_step, newer=False)

    def check(self, version: Version) -> None:
        """Raise what `update` would raise before its pause."""
        try:
            state = self._state()
            if state.version != version and not state.asleep:
                self._prefetch(version)
        finally:
            self._run.release_hold()

    def note_failure(self, error: Exception) -> None:
        """Log why an attempt failed. A remote server that is down or unfit then stops holding the trainer back."""
        self._failures = self._failures + 1 if self.error else 1
        self.error = error
        self._tell(f"{self._standing()}: {describe(error)}")
        if self._server.remote:
            attempts = _READ_ATTEMPTS if isinstance(error, PullError) else 0
            self._run.following = self._counted and self._failures < (MEND_ATTEMPTS if self.mixed else attempts)
            self._run.failed(describe(error))

    def follow(self, stop: Callable[[], bool] = lambda: False) -> None:
        """Install each new version of each run, through every failure, until this is closed or `stop` returns true."""
        failures = 0
        self._told_to_stop = stop
        while not self._is_stopping():
            try:
                if failures:
                    self._sleep(min(0.025 * 2 ** min(failures, 6), 1.0))
                self._follow_once()
                failures = 0
            except _Asleep:
                pass
            except Exception as error:
                if self._is_stopping():
                    break
                failures += 1
                self.note_failure(error)
        self._told_to_stop = lambda: False

    def _is_stopping(self) -> bool:
        return self._worker.stopping or self._told_to_stop()

    def _state(self) -> State:
        try:
            return self._server.state()
        except MxError:
            self._turns.give_back(self._server.name)  # One that is down is not paused.
            raise

    def _follow_once(self) -> None:
        state = self._state()
        if state.asleep:
            self._run.stop_following()  # It cannot catch up, so it must not hold the trainer back.
            self._sleep(_ASLEEP_SECONDS)
            return
        stopped = self.mixed or not state.whole
        refused = self._refused
        self._run.following = self._counted and refused is None
        if state.version and state.version != self._reported and not stopped:
            self._report(state.version)
        # Rank 0 would offer a refused version again at once. Another run's steps may be lower, so this is for one look.
        min_step = refused.step + 1 if refused and refused.run_id == self._run.run_id else None
        version = None
        try:
            seconds = 0.0 if stopped and self._prefetched else _LOOK_SECONDS
            version = self._next(seconds, min_step, newer=state.version is not None and not stopped)
        except WaitTimeout as reason:
            if self._run.obstacle:
                self._tell(f"{self._standing()}: {self._run.obstacle}")
            logger.debug("%s", reason)
            if min_step is not None:
                version = self._look_past(refused)
        if stopped and version is None:
            version = self._prefetched
        if version is not None and (stopped or version != state.version):
            self._move_to(version)
        elif self._server.remote and self.error and state.version and not (refused or self._run.obstacle):
            self._report(state.version)  # It answers again, and lacks nothing.

    def _look_past(self, refused: Version | None) -> Version | None:
        """The newest version, if it has taken the place of the refused one without a higher step."""
        try:
            version = self._next(0.0, None, newer=False)
        except WaitTimeout:
            return None
        if version not in (refused, self._reported):
            return version
        self._run.release_hold()
        return None

    def _next(self, seconds: float, min_step: int | None, *, newer: bool) -> Version:
        """A READY version, which rank 0 keeps until we report."""

        def wait(job: Job[Offer | None]) -> Offer | None:
            return self._run.next(job, Deadline(seconds), min_step=min_step, newer=newer, hold=self._settings.timeout)

        offer = self._worker.run(wait)
        assert offer is not None and offer.run_id is not None and offer.step is not None
        return Version(offer.version_id, offer.run_id, offer.step)

    def _move_to(self, version: Version) -> Update:
        try:
            answers = self._prefetch(version)
            if self._settings.prefetch != "off":
                self._prefetched = version
            if self._settings.prefetch != "off" or self._server.remote:
                self._run.release_hold()
            version, pause_seconds, traffic = self._swap(version)
        except _Asleep:
            self._run.release_hold()
            raise
        except BaseException as error:
            if isinstance(error, LayoutError):
                self._refused = version
                self._run.following = False  # It cannot catch up with this run, so it must not hold it back.
            self._run.failed(f"step {version.step}: {describe(error)}")
            raise
        self._run.pause_seconds = pause_seconds
        self._run.traffic = traffic
        self._report(version)
        skipped = sorted({name for answer in answers for name in answer.skipped})
        if skipped and skipped != self._skipped and self._server.reports:
            logger.warning("Skipped %s, which the model has no place for", listing(skipped))
        self._skipped = skipped
        bytes_read = traffic.bytes_read
        if self._server.reports:
            read = "" if self._server.remote else f"read {bytes_read / 1e6:.1f} MB, "
            figures = (version.step, version.run_id, read, pause_seconds * 1e3)
            logger.info("%sNow at step %s of run %s: %spaused for %.0f ms", self._log_prefix, *figures)
        return Update(version.version_id, version.run_id, version.step, bytes_read, pause_seconds)

    def _prefetch(self, version: Version) -> list[Answer]:
        """Return once every worker holds the version. Each read ends by itself, within the timeout."""
        started = time.monotonic()
        self._server.prefetch(version)
        while True:
            answers = self._server.poll()
            if not any(answer.pending for answer in answers):
                break
            # Each question costs the workers a moment between two steps, so a long read is asked about less often.
            time.sleep(min(max((time.monotonic() - started) / 16, 0.002), 0.1))
            if self._worker.stopping:
                raise Cancelled("the server is shutting down")
        if version == self._prefetched and any(answer.fault for answer in answers):
            self._prefetched = None
        raise_faults(answers)
        return answers

    def _swap(self, version: Version) -> tuple[Version, float, Traffic]:
        """Returns what was installed, the seconds from asking for the pause until it ended, and what was read."""
        self._turns.take(self._server.name, self._is_stopping)
        try:
            return self._swap_in_turn(version)
        finally:
            if self.mixed:
                self._turns.keep(self._server.name)
            else:
                self._turns.give_back(self._server.name)

    def _swap_in_turn(self, version: Version) -> tuple[Version, float, Traffic]:
        started = time.perf_counter()
        mixed = self.mixed
        try:
            if not self._server.pause(self._settings.pause_mode):
                raise _Asleep
            if self._settings.prefetch == "off":
                # While the pause waited for requests, the trainer may have moved on, or died.
                pick = self._await_newest_of_run if self._server.remote else self._newest_of_run
                version = self._server.choose(partial(pick, version)) or version
                self._prefetch(version)
            mixed = True  # Until the answers say otherwise.
            answers = self._server.install(version)
            done = all(answer.touched and not answer.fault for answer in answers)
            mixed = not done and (self.mixed or any(answer.touched for answer in answers))
            raise_faults(answers)
            if not done:
                raise _Asleep
        finally:
            self.mixed = mixed
            if not mixed:
                self._server.resume()
        return version, time.perf_counter() - started, reduce(Traffic.plus, (answer.traffic for answer in answers))

    def _newest_of_run(self, version: Version) -> Version | None:
        """Another run's would need new read plans, which a pause is no time for."""
        try:
            newest = self._next(0.0, None, newer=False)
        except WaitTimeout:
            return None
        return newest if newest.run_id == version.run_id else None

    def _await_newest_of_run(self, version: Version) -> Version:
        """For a server that held no version through its pause. It does not wait for a trainer to come back."""
        deadline = Deadline(min(_PAUSED_SECONDS, self._settings.timeout))
        while (newest := self._newest_of_run(version)) is None:
            if self._run.obstacle or self._run.run_id != version.run_id or not deadline.left():
                raise PullError(f"after the pause, run {version.run_id} had no version to give")
            self._sleep(0.01)
        return newest

    def _report(self, version: Version) -> None:
        self._reported = version
        self._refused = None
        self.error = None
        self._notice = ""
        self._run.following = self._counted
        if self._server.reports:
            self._run.installed(Offer(version.version_id, version.run_id, version.step))

    def _standing(self) -> str:
        if self.mixed:
            return "A swap failed halfway, so requests wait until another succeeds"
        return f"Staying at step {self._reported.step}" if self._reported else "Not updated"

    def _tell(self, notice: str, *, remind: bool = False) -> None:
        """Log why the server is not moving, unless that was the last thing logged."""
        due = remind and time.monotonic() > self._notice_due
        if self._server.reports and (notice != self._notice or due):
            logger.warning("%s%s", self._log_prefix, notice)
            self._notice_due = time.monotonic() + _REMINDER_SECONDS
        self._notice = notice

    def _sleep(self, seconds: float) -> None:
        self._worker.run(lambda job: job.sleep(seconds))

    def close(self) -> None:
        """Stop, and tell the trainer not to wait for this server."""
        if not self._worker.inherited:
            self._worker.stop()
            self._worker.join(CALL_TIMEOUT)

    def _finish(self) -> None:
        self._heartbeat.stop()
        self._run.close()
        self._control.close()
