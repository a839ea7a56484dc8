"""Keeping each checkpoint until its followers have read it: what they are given next, and what waits for them."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from mx_plugins.errors import listing
from mx_plugins.protocol import run_pb2 as pb
from mx_plugins.protocol.timing import Deadline, Reminder
from mx_plugins.publish.checkpoints import Checkpoint
from mx_plugins.publish.coordinator import Coordinator
from mx_plugins.publish.followers import READER_TTL
from mx_plugins.publish.versions import Reason, Request, State, Version

logger = logging.getLogger(__name__)

MOST_NAMED = 1000
"""The most checkpoints in one answer. A reader asks again for the rest."""
_POLL = 0.1
"""A follower dies in silence, so a wait looks again this often."""


class Turn(NamedTuple):
    """What a follower of checkpoints gets next."""

    missed: list[pb.MissedCheckpoint]
    """Those that are gone, and came before `version`."""
    version: Version | None


class CheckpointHolds:
    """A checkpoint is kept while a follower that has yet to read it lives. Kept ones leave one buffer for the steps.

    Args:
        coordinator: Whose lock it takes.
        reminder: Logs its waits.
        publishes_steps: If not, checkpoints may take every buffer.
    """

    def __init__(self, coordinator: Coordinator, reminder: Reminder, *, publishes_steps: bool) -> None:
        self._coordinator = coordinator
        self._checkpoints = coordinator.checkpoints
        self._followers = coordinator.followers
        self._reminder = reminder
        self._most_kept = max(coordinator.buffers - 1, 1) if publishes_steps else coordinator.buffers
        self._awaited: Callable[[], list[str]] = list

    # For the training thread.

    def begin(self, request: Request) -> None:
        """Before a publish. If it is of a checkpoint, list that, with its step's snapshot if there is one already."""
        with self._coordinator.changed:
            published = self._published(request)
            if not request.is_checkpoint or (published and self._checkpoints.of_snapshot(published.number)):
                return
            self._checkpoints.begin(request.step)
            if published:
                self._checkpoints.assign(published.number)
            self._coordinator.notify()

    def wait_for_room(self, request: Request, deadline: Deadline) -> bool:
        """Wait until the kept checkpoints leave a buffer for a publish. Returns false if they still do not."""
        if not self._in_the_way(request):
            return True

        def awaited() -> list[str]:
            oldest = self._in_the_way(request)
            return self._followers.awaiting(oldest.number) if oldest else []

        def notice() -> str:
            return f"Step {request.step} waits to be published: {listing(awaited())} must first read a checkpoint"

        self._awaited = awaited
        with self._reminder.during(notice), self._coordinator.changed:
            while self._in_the_way(request) and deadline.left():
                self._coordinator.changed.wait(deadline.left(_POLL))
            self._awaited = list
            return self._in_the_way(request) is None

    def make_room(self, request: Request, waited: float) -> None:
        """Give up the oldest kept checkpoints. Only the slowest followers lose by that."""
        with self._coordinator.changed:
            while oldest := self._in_the_way(request):
                logger.warning(
                    "Step %d waited %g s for %s to read the checkpoint of step %d, which is now given up",
                    request.step,
                    waited,
                    listing(self._followers.awaiting(oldest.number)),
                    oldest.step,
                )
                self._give_up(oldest, f"the trainer needed its buffer, and had waited {waited:g} s for this reader")
            self._coordinator.sweep()

    def end(self, error: str) -> None:
        """After a publish, whatever came of it."""
        with self._coordinator.changed:
            if self._checkpoints.publishing:
                self._checkpoints.end(error)
                self._coordinator.notify()

    def give_up_all(self) -> None:
        """The run is closing, and has waited long enough."""
        with self._coordinator.changed:
            for version in self._kept():
                self._give_up(version, "the run closed before this reader came for it")

    def awaited(self) -> list[str]:
        """The followers that the trainer is waiting for just now."""
        return self._awaited()

    def _published(self, request: Request) -> Version | None:
        """The version that has the request's weights already."""
        last = self._coordinator.history.last
        if request.reason.repeats_a_step and last and last.step == request.step and not last.error:
            return last
        return None

    def _kept(self) -> list[Version]:
        """Oldest first."""
        coordinator = self._coordinator
        live = coordinator.versions(State.READY) + coordinator.expected()
        kept = [version for version in live if self._followers.awaiting(version.number)]
        return sorted(kept, key=lambda version: version.number)

    def _in_the_way(self, request: Request) -> Version | None:
        """The oldest kept checkpoint, if the others than the request's own take too many buffers."""
        if request.reason is Reason.STEP:
            return None  # It is skipped instead.
        with self._coordinator.changed:
            own = self._published(request)
            others = [version for version in self._kept() if own is None or version.number != own.number]
        allowed = self._most_kept if request.is_checkpoint else self._coordinator.buffers
        return others[0] if len(others) >= allowed else None

    def _give_up(self, version: Version, loss: str) -> None:
        if checkpoint := self._checkpoints.of_snapshot(version.number):
            checkpoint.loss = loss

    # For the run service.

    def next_turn(self, request: pb.NextRequest) -> Turn:
        """The first checkpoint after the reader's last that is not gone. After them all come the final weights."""
        coordinator = self._coordinator
        with coordinator.changed:
            ready = {version.number: version for version in coordinator.versions(State.READY)}
            coming = {version.number for version in coordinator.expected()}
            missed: list[pb.MissedCheckpoint] = []
            for checkpoint in self._checkpoints.after(request.reader.checkpoints_done, MOST_NAMED):
                if checkpoint.number in ready:
                    version = ready[checkpoint.number]
                    self._followers.give(request, version)
                    return Turn(missed, version)
                if checkpoint.number in coming or checkpoint is self._checkpoints.publishing:
                    return Turn(missed, None)
                reason = self._why_gone(checkpoint)
                missed.append(pb.MissedCheckpoint(index=checkpoint.index, step=checkpoint.step, reason=reason))
            return Turn(missed, None if missed else self._followers.give_final(request))

    def _why_gone(self, checkpoint: Checkpoint) -> str:
        version = None if checkpoint.number is None else self._coordinator.history.find(checkpoint.number)
        if version and version.error:
            return f"it could not be published: {version.error}"
        return checkpoint.loss or f"this reader was not following then, or had been silent for {READER_TTL:g} s"
