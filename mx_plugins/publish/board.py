"""Rank 0's record of its run's versions and readers, served as the run service. It makes no calls of its own."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from mx_plugins.errors import PublishError, WaitTimeout, listing
from mx_plugins.protocol import run_pb2 as pb
from mx_plugins.protocol.control import HEARTBEAT
from mx_plugins.protocol.rpc import Code, RpcError
from mx_plugins.protocol.timing import LONG_POLL, PATIENCE, Deadline

logger = logging.getLogger(__name__)

READER_TTL = 3 * HEARTBEAT
"""A reader that is silent for this long no longer counts as a follower."""
LONGEST_HOLD = 60.0
_VERSIONS_KEPT = 1024


@dataclass(eq=False)
class Version:
    number: int
    version_id: str
    step: int
    given: bool = False
    """An orchestrator created it, and will release it."""
    created: float = field(default_factory=time.monotonic)
    trainer_seconds: float = 0.0
    settled: bool = False
    """It has turned READY or, with an `error`, never will."""
    error: str = ""
    lost: bool = False
    """The error is the control plane's, not the weights'."""
    withdrawn: bool = False
    """It is no longer given to readers."""
    retired: bool = False
    """The control plane knows that too."""
    freed: bool = False
    """No lease on it is left, so its buffer may be overwritten."""
    leased: bool = False
    """It was retired, but could not be freed at the last try."""

    @property
    def state(self) -> str:
        return "failed" if self.error else "retired" if self.withdrawn else "ready" if self.settled else "staging"


@dataclass
class _Reader:
    seen: float = 0.0
    following: bool = False
    installed: Version | None = None
    error: str = ""
    waiting: pb.NextRequest | None = None
    held: Version | None = None
    held_until: float = 0.0
    knows_end: bool = False

    @property
    def reading(self) -> Version | None:
        """What it was last given, unless it has reported back or seems to have died."""
        return self.held if time.monotonic() < max(self.held_until, self.seen + READER_TTL) else None


def _has(reader: _Reader, version: Version) -> bool:
    return reader.installed is not None and reader.installed.number >= version.number


class Board:
    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self.newest: Version | None = None
        """The newest version that turned READY."""
        self.failures: list[Version] = []
        """Failed versions that the ranks have not been told of."""
        self.slots: dict[str, int] = {}
        """A rank that serves each."""
        self._awaited: Callable[[], list[str]] = list
        # Not kept in a message, which never frees a string that is replaced.
        self._skips, self._last_skip, self._failed, self._last_failure = 0, "", 0, ""
        self._changed = threading.Condition()
        self._by_id: dict[str, Version] = {}
        self._versions: dict[int, Version] = {}
        self._readers: dict[str, _Reader] = {}
        self._ended = self._closed = False
        self._rising_from = 0
        """The first version since steps last failed to rise. Earlier ones are stale, whatever their step."""

    def add(self, version: Version) -> None:
        with self._changed:
            previous = self._versions.get(version.number - 1)
            if previous and previous.step >= version.step and not previous.error:
                self._rising_from = version.number
            self._versions[version.number] = self._by_id[version.version_id] = version
            if old := self._versions.pop(version.number - _VERSIONS_KEPT, None):
                self._by_id.pop(old.version_id, None)

    def skip(self, step: int, reason: str) -> None:
        with self._changed:
            self._skips, self._last_skip = self._skips + 1, f"step {step}: {reason}"

    def settle(self, version: Version, error: str = "", *, lost: bool = False) -> None:
        with self._changed:
            if version.settled:
                return
            version.settled, version.error, version.lost = True, error, lost
            if error:
                self._failed, self._last_failure = self._failed + 1, f"step {version.step}: {error}"
                self.failures.append(version)
            elif self.newest is None or self.newest.number < version.number:
                self.newest = version
                # Waiting readers get their hold now, or a trainer that publishes in a tight loop would starve them.
                for reader in self._readers.values():
                    self._grant(reader)
            self._changed.notify_all()

    def lose(self, version: Version, error: str) -> None:
        with self._changed:
            version.settled, version.withdrawn, version.lost, version.error = True, True, True, error
            self._changed.notify_all()

    def take_failures(self) -> list[Version]:
        with self._changed:
            failures, self.failures = self.failures, []
            return failures

    def withdraw(self, version: Version) -> bool:
        """Stop giving a version to readers, unless it is still being staged or is held."""
        with self._changed:
            now = time.monotonic()
            held = any(reader.held is version and reader.held_until > now for reader in self._readers.values())
            version.withdrawn |= version.settled and not held
            return version.withdrawn

    def mark(self, version: Version, *, freed: bool) -> None:
        with self._changed:
            version.freed, version.leased = freed, not freed
            self._changed.notify_all()

    def holder(self, version: Version) -> str:
        """Who keeps a version's buffer busy, in words."""
        who = listing(self._holders(version)) or "a reader" if version.settled else "ranks that are still staging"
        return f"{who} on {version.version_id}"

    def _holders(self, version: Version) -> list[str]:
        if version.given and not version.retired:
            return ["the orchestrator's missing release"]
        with self._changed:
            names = [name for name, reader in self._readers.items() if reader.reading is version]
        return names or ["a reader's lease"] * version.leased

    def wait(self, condition: Callable[[], object], deadline: Deadline) -> bool:
        """Wakes at every change, and twice a second for readers that expire in silence."""
        with self._changed:
            while not condition() and deadline.left():
                self._changed.wait(deadline.left(0.5))
            return bool(condition())

    def wait_for_readers(self, step: int, deadline: Deadline) -> bool:
        """Wait until some reader, and every follower, has installed the weights of `step` or later.

        Returns False if the control plane has lost those weights, so that they must be published again.
        """

        def recent(version: Version | None) -> bool:
            return version is not None and version.step >= step and version.number >= self._rising_from

        def fresh(reader: _Reader) -> bool:
            return recent(reader.installed)

        def behind() -> list[str]:
            late = [name for name, reader in self._followers().items() if not fresh(reader)]
            if late or any(map(fresh, self._readers.values())):
                return late
            return list(self._readers) or ["a first reader"]

        def hopeless() -> bool:
            installing = any(recent(reader.reading) for reader in self._readers.values())
            return not installing and all(each.error or each.freed for each in self._versions.values() if recent(each))

        with self._changed:
            self._awaited = behind
            self.wait(lambda: not behind() or hopeless(), Deadline(deadline.left(PATIENCE)))
            if not self._readers and deadline.left() and not hopeless():
                logger.warning("max_lag_steps is set, so training waits until a reader has pulled the weights")
            self.wait(lambda: not behind() or hopeless(), deadline)
            self._awaited = list
            if (late := behind()) and hopeless():
                last = self._versions[max(self._versions)] if self._versions else None
                if last and last.lost and not last.given and deadline.left():
                    return False
                errors = listing(each.error for each in self._versions.values() if recent(each) and each.error)
                raise PublishError(f"max_lag_steps needs step {step} or later, which could not be published. {errors}")
            if late:
                raise WaitTimeout(
                    f"max_lag_steps: waited {deadline.seconds:g} s for {listing(late)} to install step {max(step, 0)}"
                )
            return True

    def end(self, deadline: Deadline) -> list[str]:
        """Publish nothing more, and let followers install the newest version. Returns those that did not in time."""

        def unfinished() -> list[str]:
            return [name for name, reader in self._followers().items() if not reader.knows_end]

        with self._changed:
            self._ended = True
            self._changed.notify_all()
            self.wait(lambda: not unfinished(), deadline)
            return unfinished()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _followers(self) -> dict[str, _Reader]:
        since = time.monotonic() - READER_TTL
        return {name: reader for name, reader in self._readers.items() if reader.following and reader.seen > since}

    def _check_run(self, run_id: str) -> None:
        if run_id != self.run_id or self._closed:
            raise RpcError(Code.NOT_FOUND, f"the run {run_id} is over")

    def _hear(self, report: pb.Reader) -> _Reader:
        now = time.monotonic()
        if report.id not in self._readers:
            self._readers = {name: old for name, old in self._readers.items() if old.seen > now - 40 * READER_TTL}
        reader = self._readers.setdefault(report.id, _Reader())
        reader.seen, reader.following, reader.error = now, report.following, report.error
        installed = self._by_id.get(report.installed)
        if installed and not _has(reader, installed):  # Its heartbeat's report may arrive after a newer one.
            reader.installed = installed
        self._changed.notify_all()
        return reader

    def _grant(self, reader: _Reader) -> None:
        request, version = reader.waiting, self.newest
        if request is None or version is None or version.withdrawn or (request.newer and _has(reader, version)):
            return
        if not request.HasField("min_step") or version.step >= request.min_step:
            reader.waiting, reader.held = None, version
            reader.held_until = time.monotonic() + min(request.hold_seconds, LONGEST_HOLD)

    def _tell_end(self, reader: _Reader) -> bool:
        reader.knows_end = self._ended and (not self.newest or self.newest.withdrawn or reader.installed is self.newest)
        self._changed.notify_all()
        return reader.knows_end

    def Next(self, request: pb.NextRequest) -> pb.NextReply:
        with self._changed:
            self._check_run(request.run_id)
            reader = self._hear(request.reader)
            reader.waiting, reader.held = request, None
            self._grant(reader)
            self._changed.wait_for(
                lambda: reader.held or self._ended or self._closed, min(request.wait_seconds, LONG_POLL)
            )
            reader.waiting = None
            if reader.held:
                version = reader.held
                return pb.NextReply(
                    version_id=version.version_id, step=version.step, trainer_seconds=version.trainer_seconds
                )
            return pb.NextReply(ended=self._tell_end(reader))

    def Report(self, request: pb.ReportRequest) -> pb.ReportReply:
        with self._changed:
            self._check_run(request.run_id)
            if not request.reader.id:
                return pb.ReportReply()
            reader = self._hear(request.reader)
            if request.release_hold:
                reader.held = None
            installed = self._by_id.get(request.reader.installed)
            return pb.ReportReply(ended=self._tell_end(reader), step=installed.step if installed else None)

    def _version(self, run_id: str, number: int) -> Version:
        self._check_run(run_id)
        if number not in self._versions:
            raise RpcError(Code.NOT_FOUND, f"version {number} is older than the {_VERSIONS_KEPT} that are remembered")
        return self._versions[number]

    def Settle(self, request: pb.SettleRequest) -> pb.Empty:
        with self._changed:
            self.settle(self._version(request.run_id, request.number), request.error, lost=request.lost)
        return pb.Empty()

    def Outcome(self, request: pb.OutcomeRequest) -> pb.OutcomeReply:
        with self._changed:
            version = self._version(request.run_id, request.number)

            def reached() -> bool:
                return version.freed if request.freed else version.settled

            self._changed.wait_for(lambda: reached() or self._closed, min(request.wait_seconds, LONG_POLL))
            return pb.OutcomeReply(reached=reached(), error=version.error)

    def Status(self, request: pb.StatusRequest) -> pb.StatusReply:
        def described(version: Version) -> pb.VersionStatus:
            return pb.VersionStatus(
                id=version.version_id,
                step=version.step,
                age_seconds=now - version.created,
                state=version.state,
                error=version.error,
                held_by=self._holders(version),
            )

        with self._changed:
            self._check_run(request.run_id)
            now = time.monotonic()
            reply = pb.StatusReply(
                newest=described(self.newest) if self.newest else None,
                versions=[described(version) for version in self._versions.values() if not version.freed],
                slots=self.slots,
                skips=self._skips,
                last_skip=self._last_skip,
                failures=self._failed,
                last_failure=self._last_failure,
                waiting_for=listing(self._awaited()),
            )
            for name, reader in self._readers.items():
                if reader.following or now - reader.seen < READER_TTL:
                    step, silence = reader.installed.step if reader.installed else None, now - reader.seen
                    reply.readers.add(
                        id=name, following=reader.following, step=step, silent_seconds=silence, error=reader.error
                    )
            return reply
