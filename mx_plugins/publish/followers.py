"""Rank 0's record of its readers: what each has installed, waits for and is about to lease."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mx_plugins.protocol import run_pb2 as pb
from mx_plugins.protocol.control import HEARTBEAT
from mx_plugins.publish.checkpoints import Checkpoints
from mx_plugins.publish.versions import Snapshot, Version

READER_TTL = 3 * HEARTBEAT
"""A reader that is silent for this long no longer counts as a follower."""
FORGET_AFTER = 40 * READER_TTL
LONGEST_READ = 300.0
LONGEST_HOLD = 60.0
IDS_KEPT = 1024
FINDING_SECONDS = 1.0
"""A reader that waits for a run finds it within this time. Until then, checkpoints are kept in case one comes."""


class Poll(NamedTuple):
    """A reader's wait for a version. `wake` may be called from any thread."""

    request: pb.NextRequest
    wake: Callable[[], None]


@dataclass
class _Reader:
    """What is known of one reader."""

    report: pb.Reader
    seen: float
    installed: Snapshot | None = None
    poll: Poll | None = None
    given: Version | None = None
    """What it was last given, until it reports back."""
    held_until: float = 0.0
    """Until then that version stays READY, so that the reader can lease it."""
    knows_end: bool = False
    checkpoints_done: int = 0

    def has(self, snapshot: Snapshot) -> bool:
        return self.installed is not None and self.installed.number >= snapshot.number

    def is_reading(self, now: float) -> bool:
        return self.given is not None and now < max(self.held_until, self.seen + READER_TTL)


class Followers:
    """All readers that have spoken to rank 0. It shares the coordinator's lock, and notifies it of every report."""

    def __init__(
        self, changed: threading.Condition, on_hold_released: Callable[[str], None], checkpoints: Checkpoints
    ) -> None:
        self._changed = changed
        self._checkpoints = checkpoints
        self._on_hold_released = on_hold_released
        self._readers: dict[str, _Reader] = {}
        self._snapshots: dict[str, Snapshot] = {}
        self._offered: Version | None = None
        self._found_by = math.inf
        self.ended = False
        """Nothing newer will come."""
        self._next_sweep = time.monotonic() + FORGET_AFTER

    # For the coordinator, which holds the lock.

    def expect(self, version: Version) -> None:
        """Readers may report this version from now on."""
        self._found_by = min(self._found_by, time.monotonic() + FINDING_SECONDS)
        self._snapshots[version.version_id] = version.snapshot
        if len(self._snapshots) > IDS_KEPT:
            del self._snapshots[next(iter(self._snapshots))]

    def offer(self, version: Version) -> None:
        """Waiting readers get their hold now, or a trainer that publishes in a tight loop would starve them."""
        self._offered = version
        for reader in self._readers.values():
            self._give(reader)

    def withdraw(self, version_id: str) -> None:
        if self._offered and self._offered.version_id == version_id:
            self._offered = None

    def is_held(self, version: Version) -> bool:
        """Whether a reader is about to lease it, or it is a checkpoint that a follower has yet to read."""
        now = time.monotonic()
        holding = (reader.given for reader in self._readers.values() if reader.held_until > now)
        given = any(each is not None and each.version_id == version.version_id for each in holding)
        return given or bool(self.awaiting(version.number))

    def awaiting(self, number: int) -> list[str]:
        """The live followers for which a snapshot is kept, as a checkpoint that they have yet to read."""
        with self._changed:
            checkpoint = self._checkpoints.of_snapshot(number)
            if checkpoint is None or checkpoint.loss:
                return []
            if time.monotonic() < self._found_by and not any(
                each.report.checkpoints for each in self._readers.values()
            ):
                return ["any reader that has yet to find this run"]
            return [name for name, done in self.checkpoints_done().items() if done < checkpoint.index]

    def checkpoints_done(self) -> dict[str, int]:
        """For each live follower of checkpoints, how many it has dealt with."""
        with self._changed:
            return {name: each.checkpoints_done for name, each in self._followers().items() if each.report.checkpoints}

    def may_be_reading(self, version_id: str) -> bool:
        """Whether a reader was given it and has not reported back. One that does not follow is silent as it reads."""
        since = time.monotonic() - LONGEST_READ
        given = (reader.given for reader in self._readers.values() if reader.seen > since)
        return any(version is not None and version.version_id == version_id for version in given)

    def reading(self) -> dict[str, Version]:
        """What each reader was last given, unless it has reported back or seems to have died."""
        now = time.monotonic()
        return {name: each.given for name, each in self._readers.items() if each.given and each.is_reading(now)}

    # For the waits of the training thread.

    def behind(self, is_recent: Callable[[Snapshot], bool]) -> list[str]:
        """Who must yet install recent weights: every follower of steps, and at least one reader."""
        with self._changed:
            readers = {name: each for name, each in self._readers.items() if not each.report.checkpoints}
            current = {name for name, each in readers.items() if each.installed and is_recent(each.installed)}
            late = [name for name in self._followers() if name in readers and name not in current]
            if late or current:
                return late
            return list(readers) or ["a first reader"]

    def end(self) -> None:
        """Tell readers that nothing newer will come."""
        with self._changed:
            self.ended = True
            self.hang_up()

    def hang_up(self) -> None:
        """Answer every reader that is waiting."""
        with self._changed:
            for reader in self._readers.values():
                if reader.poll:
                    reader.poll.wake()

    def unfinished(self) -> list[str]:
        """The followers that have not yet learnt that they have the last version."""
        with self._changed:
            return [name for name, reader in self._followers().items() if not reader.knows_end]

    # For the run service.

    def begin_poll(self, poll: Poll) -> bool:
        """Returns whether there is something to answer already."""
        with self._changed:
            reader = self._hear(poll.request.reader)
            self._release_hold(reader)
            reader.poll = poll
            self._give(reader)
            return reader.given is not None or self.ended

    def end_poll(self, poll: Poll) -> Version | None:
        """Returns the version that the reader was given meanwhile, if any."""
        with self._changed:
            reader = self._readers[poll.request.reader.id]
            if reader.poll is poll:  # It may have given this one up, and sent another.
                reader.poll = None
            return reader.given

    def give(self, request: pb.NextRequest, version: Version) -> None:
        """Hold a READY version for a reader that has just reported, so that it can lease it."""
        with self._changed:
            reader = self._readers[request.reader.id]
            reader.given = version
            reader.held_until = time.monotonic() + min(request.hold_seconds, LONGEST_HOLD)

    def give_final(self, request: pb.NextRequest) -> Version | None:
        """`give` a follower of checkpoints the last version of a closing run, if it needs that."""
        with self._changed:
            version = self._final_for(self._readers[request.reader.id], request.newer)
            if version:
                self.give(request, version)
            return version

    def _final_for(self, reader: _Reader, newer: bool) -> Version | None:
        version = self._offered
        if not self.ended or version is None or self._checkpoints.of_snapshot(version.number):
            return None
        return None if newer and reader.has(version.snapshot) else version

    def report(self, report: pb.Reader, *, release_hold: bool) -> Snapshot | None:
        """Returns the snapshot that the reader says it has, if that is one of this run's."""
        with self._changed:
            reader = self._hear(report)
            if release_hold:
                self._release_hold(reader)
            return self._snapshots.get(report.installed)

    def tell_end(self, reader_id: str) -> bool:
        """Whether the run is closing, and has nothing newer for this reader. The reader must be told."""
        with self._changed:
            reader = self._readers[reader_id]
            if reader.report.checkpoints:
                has_all = reader.checkpoints_done >= len(self._checkpoints) and not self._final_for(reader, newer=True)
            else:
                has_all = self._offered is None or reader.has(self._offered.snapshot)
            reader.knows_end = self.ended and has_all
            if reader.knows_end:
                self._changed.notify_all()
            return reader.knows_end

    def statuses(self) -> list[pb.ReaderStatus]:
        with self._changed:
            now = time.monotonic()
            return [
                pb.ReaderStatus(
                    id=name,
                    following=reader.report.following,
                    step=reader.installed.step if reader.installed else None,
                    silent_seconds=now - reader.seen,
                    error=reader.report.error,
                    pause_seconds=reader.report.pause_seconds,
                    last_read=reader.report.last_read,
                    checkpoints=reader.report.checkpoints,
                )
                for name, reader in self._readers.items()
                if reader.report.following or now - reader.seen < READER_TTL
            ]

    def _followers(self) -> dict[str, _Reader]:
        since = time.monotonic() - READER_TTL
        return {name: each for name, each in self._readers.items() if each.report.following and each.seen > since}

    def _hear(self, report: pb.Reader) -> _Reader:
        now = time.monotonic()
        if now > self._next_sweep:
            self._next_sweep = now + READER_TTL
            self._readers = {name: each for name, each in self._readers.items() if each.seen > now - FORGET_AFTER}
        reader = self._readers.setdefault(report.id, _Reader(report, now))
        reader.report = report
        reader.seen = now
        installed = self._snapshots.get(report.installed)
        if installed and not reader.has(installed):  # Its heartbeat's report may arrive after a newer one.
            reader.installed = installed
        reader.checkpoints_done = max(reader.checkpoints_done, report.checkpoints_done)
        self._changed.notify_all()
        return reader

    def _give(self, reader: _Reader) -> None:
        poll = reader.poll
        version = self._offered
        if poll is None or version is None:
            return
        if poll.request.newer and reader.has(version.snapshot):
            return
        if poll.request.HasField("min_step") and version.step < poll.request.min_step:
            return
        reader.poll = None
        self.give(poll.request, version)
        poll.wake()

    def _release_hold(self, reader: _Reader) -> None:
        if version := reader.given:
            reader.given = None
            self._on_hold_released(version.version_id)
