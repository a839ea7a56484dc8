"""Rank 0's decisions for the training thread: which buffer a publish gets, and how long anything is waited for."""

import logging
import time
from collections.abc import Callable, Mapping

from mx_plugins.errors import MxError, PublishError, WaitTimeout, listing
from mx_plugins.protocol.control import CALL_TIMEOUT
from mx_plugins.protocol.rpc import RpcError
from mx_plugins.protocol.runs import NameTaken
from mx_plugins.protocol.timing import Deadline, Reminder
from mx_plugins.publish.checkpoint_holds import CheckpointHolds
from mx_plugins.publish.coordinator import Coordinator
from mx_plugins.publish.keeper import Keeper
from mx_plugins.publish.run_record import RunRecord, already_used
from mx_plugins.publish.versions import PENDING, Fault, Reason, Request, Retirer, State, Version

logger = logging.getLogger(__name__)

NEAR = 0.006
"""A step lets the keeper catch up only if the control plane's round trip is this short. That takes three of them."""
STALLED = 0.1
"""It stops as soon as one call takes this long,"""
CATCH_UP = 0.25
"""or this much time has passed."""
BRIEF = 2.0
"""How long a checkpoint waits for the control plane. So does a step that has no second buffer to turn to."""
_POLL = 0.01


class Busy(PublishError):
    """A step is skipped."""


class Leader:
    """Waits on the coordinator, and never on a call of its own, except to check an orchestrator's version."""

    def __init__(
        self, coordinator: Coordinator, keeper: Keeper, record: RunRecord, reminder: Reminder, holds: CheckpointHolds
    ) -> None:
        self._holds = holds
        self._coordinator = coordinator
        self._keeper = keeper
        self._record = record
        self._reminder = reminder
        self._control = record.control
        self._waited_out: list[str] = []
        """The pending versions that a step last gave up on. Later steps do not wait for them again."""
        self._lagging: Callable[[], list[str]] = list

    def _wait(self, condition: Callable[[], object], deadline: Deadline, poll: float = 0.1) -> bool:
        """Wakes at every change, and now and then for what expires in silence."""
        with self._coordinator.changed:
            while not condition() and deadline.left():
                self._coordinator.changed.wait(deadline.left(poll))
            return bool(condition())

    # Publishing.

    def is_needless(self, request: Request, deadline: Deadline) -> bool:
        """Whether a checkpoint's or the final step is published already. The control plane must confirm it."""
        if not request.reason.repeats_a_step:
            return False
        plane = deadline if request.reason is Reason.FINAL else Deadline(deadline.left(BRIEF))

        def is_silent() -> bool:
            return not plane.left() and self._control.round_trips.latest >= BRIEF

        with self._reminder.during(lambda: f"Step {request.step} waits to be published: {self._obstacle()}"):
            for _ in plane.attempts():
                done = self._keeper.request_round(inspect=True)
                self._wait(lambda: done.is_set() or is_silent(), deadline)  # noqa: B023
                if done.is_set() and self._keeper.outage is None:
                    break
            else:
                raise self._gave_up(request, deadline, str(self._keeper.outage or self._silence()))
            self._wait(lambda: not self._coordinator.expected() or self._keeper.outage, deadline)
        with self._coordinator.changed:
            last = self._coordinator.history.last
            return last is not None and last.step == request.step and not last.error

    def check_driver_version(self, request: Request, deadline: Deadline) -> None:
        """An orchestrator's version is known only to the control plane, as is whether it has released the last."""
        if (uid := request.driver_version) is None:
            return
        if any(version.version_id == uid for version in self._coordinator.versions()):
            raise already_used(uid)
        budget = Deadline(deadline.left(BRIEF)) if request.reason is Reason.STEP else deadline
        with self._reminder.during(lambda: f"Step {request.step} waits to be published: {self._silence()}"):
            for _ in budget.attempts():
                try:
                    self._record.check_driver_version(uid, max(budget.left(CALL_TIMEOUT), CATCH_UP))
                    self._wait(self._keeper.request_round().is_set, budget)
                    return
                except RpcError as error:
                    obstacle = str(error)
        raise self._gave_up(request, deadline, obstacle)

    def reserve(self, request: Request, deadline: Deadline, *, rehearsed: bool) -> Version | None:
        """Start a version in an idle buffer or, failing that, in the newest version's.

        The newest is given up only for weights that are known to be good. So unless they were `rehearsed`, this
        returns None where it would do that. Raises `Busy` for a step that is to be skipped.
        """
        if version := self._start(request):
            return version
        with self._reminder.during(lambda: f"Step {request.step} waits to be published: {self._obstacle()}"):
            for _ in deadline.attempts():
                may_wait = self._patience(request, deadline)
                if version := self._catch_up(request, may_wait):
                    return version
                if may_wait() and self._may_overwrite(request):
                    if not rehearsed:
                        return None
                    if version := self._overwrite(request, may_wait):
                        return version
                elif self._may_take_over(request):
                    if not rehearsed:
                        return None
                    if version := self._coordinator.take_over(request):
                        return version
                if request.reason is Reason.STEP or (request.reason is Reason.CHECKPOINT and self._keeper.outage):
                    break
        raise self._gave_up(request, deadline, self._obstacle())

    def refuse(self, request: Request, faults: Mapping[int, Fault], deadline: Deadline) -> Version:
        """Start a version that has failed its rehearsal."""
        if version := self._coordinator.refuse(request, faults):
            return version
        raise self._gave_up(request, deadline, self._obstacle())

    def _start(self, request: Request) -> Version | None:
        return None if self._keeper.outage else self._coordinator.start(request)

    def _may_overwrite(self, request: Request) -> bool:
        return self._coordinator.has_id_for(request) and self._coordinator.overwritable() is not None

    def _may_take_over(self, request: Request) -> bool:
        """The control plane is too far away to ask, and a slow reader of the other buffers must hold nobody back."""
        coordinator = self._coordinator
        if self._keeper.outage or not self._may_overwrite(request) or not coordinator.may_take_over():
            return False
        held = coordinator.versions(State.READY, State.LEASED)
        return len({version.buffer for version in held} - {None}) == coordinator.buffers

    def _patience(self, request: Request, deadline: Deadline) -> Callable[[], bool]:
        """Returns a function that tells whether a publish may still wait for the keeper and the other ranks."""
        if request.reason is not Reason.STEP:
            return lambda: self._keeper.outage is None and deadline.left() > 0
        # A host that has run ahead of its GPU is at least this far ahead again, with the next step queued.
        slack = Deadline(self._wait_for_own_copy(deadline) / 2)
        trips = self._control.round_trips
        if self._pending_ids() and self._pending_ids() == self._waited_out:
            budget = Deadline(0)
        elif self._coordinator.buffers == 1:
            budget = Deadline(BRIEF)
        else:
            budget = Deadline(CATCH_UP if trips.shortest < NEAR else 0)
        stalled = BRIEF if self._coordinator.buffers == 1 else STALLED

        def may_wait() -> bool:
            if self._keeper.outage or not deadline.left():
                return False
            return slack.left() > 0 or (budget.left() > 0 and trips.latest < stalled)

        return may_wait

    def _pending_ids(self) -> list[str]:
        return [version.version_id for version in self._coordinator.versions(*PENDING)]

    def _wait_for_own_copy(self, deadline: Deadline) -> float:
        """Wait for the oldest copy that has not completed, which costs a GPU nothing. Returns the seconds waited."""
        copying = self._coordinator.versions(State.COPYING)
        if not copying or self._keeper.outage:
            return 0.0
        started = time.monotonic()
        oldest = copying[0].version_id
        self._wait(
            lambda: all(each.version_id != oldest for each in self._coordinator.versions(State.COPYING)), deadline
        )
        return time.monotonic() - started

    def _catch_up(self, request: Request, may_wait: Callable[[], bool]) -> Version | None:
        """Let what is under way finish, until that frees a buffer or nothing more will happen without a reader."""
        coordinator = self._coordinator
        looked = self._keeper.request_round()
        with coordinator.changed:
            while (version := self._start(request)) is None and may_wait():
                under_way = coordinator.expected() or coordinator.versions(State.WITHDRAWN, State.RETIRED)
                if looked.is_set() and not under_way and coordinator.has_id_for(request):
                    break
                coordinator.changed.wait(_POLL)
            self._waited_out = [] if version else self._pending_ids()
            return version

    def _overwrite(self, request: Request, may_wait: Callable[[], bool]) -> Version | None:
        """A lease shows only once a version is retired. If there is one, the version is offered again."""
        with self._coordinator.changed:
            newest = self._coordinator.withdraw_newest()
            if newest is None:
                return None
            version = self._catch_up(request, may_wait)
            if version is None or version.buffer != newest.buffer:
                self._coordinator.restore(newest)
            return version

    def _gave_up(self, request: Request, deadline: Deadline, obstacle: str) -> MxError:
        if request.reason is Reason.STEP:
            with self._coordinator.changed:
                self._coordinator.history.note_skip(request.step, obstacle)
            return Busy(obstacle)
        if deadline.left():
            return PublishError(f"step {request.step} was not published: {obstacle}")
        return WaitTimeout(f"waited {deadline.seconds:g} s to publish step {request.step}: {obstacle}")

    def take_failures(self, but_not: int = 0) -> list[str]:
        with self._coordinator.changed:
            return self._coordinator.history.take_failures(but_not)

    # Whom things wait for, in words.

    def _silence(self) -> str:
        return f"the control plane at {self._control.address} is slow to answer"

    def _obstacle(self) -> str:
        if outage := self._keeper.outage:
            return str(outage)
        if self._coordinator.free_buffer() is not None or self._control.round_trips.latest >= STALLED:
            return self._silence()
        return f"every buffer is busy, with {self.describe_holders(self._coordinator.versions())}"

    def describe_holders(self, versions: list[Version]) -> str:
        held = {version.version_id: self.holders(version) for version in versions}
        return listing(f"{listing(names)} on {uid}" for uid, names in held.items() if names) or "the newest version"

    def holders(self, version: Version) -> list[str]:
        """Who keeps a version's buffer busy."""
        if version.state in PENDING:
            return ["ranks that are still staging"]
        if version.state is State.READY and version.retirer is Retirer.DRIVER:
            return ["the orchestrator's missing release"]
        with self._coordinator.changed:
            reading = self._coordinator.followers.reading()
        names = [name for name, given in reading.items() if given.version_id == version.version_id]
        if version.state is State.READY:
            names += self._coordinator.followers.awaiting(version.number)
        if names:
            return list(dict.fromkeys(names))
        if version.state is State.LEASED:
            return ["a reader's lease"]
        return [] if version.state is State.READY else [f"the control plane at {self._control.address}"]

    def lagging(self) -> list[str]:
        """The readers that the trainer is waiting for just now."""
        return self._lagging() or self._holds.awaited()

    # Waiting for readers.

    def wait_for_readers(self, step: int, deadline: Deadline) -> None:
        """Wait until some reader, and every follower, has installed the weights of `step` or later."""
        coordinator = self._coordinator
        history = coordinator.history

        def behind() -> list[str]:
            return coordinator.followers.behind(lambda snapshot: history.is_recent(snapshot, step))

        def hopeless() -> bool:
            coming = coordinator.versions(State.READY, State.RETIRED, State.LEASED, State.WITHDRAWN)
            coming += [*coordinator.expected(), *coordinator.followers.reading().values()]
            return not any(history.is_recent(each.snapshot, step) and not each.error for each in coming)

        def awaited() -> str:
            return f"{listing(behind())} to install step {max(step, 0)}"

        self._lagging = behind
        with self._reminder.during(lambda: f"max_lag_steps is set, so training waits for {awaited()}"):
            self._wait(lambda: not behind() or hopeless(), deadline)
        self._lagging = list
        with coordinator.changed:
            if behind() and hopeless():
                errors = listing(history.recent_errors(step))
                raise PublishError(f"max_lag_steps needs step {step} or later, which could not be published. {errors}")
            if behind():
                outage = f". {self._keeper.outage}" if self._keeper.outage else ""
                raise WaitTimeout(f"max_lag_steps: waited {deadline.seconds:g} s for {awaited()}{outage}")

    def drain(self, deadline: Deadline) -> bool:
        """Let the last version turn READY, followers install it, and readers finish.

        Returns false if it is to be called again, with a new deadline: a follower gets one for each checkpoint.
        """
        coordinator = self._coordinator

        def settled() -> bool:
            """An outage is waited out only for weights that no reader has been offered."""
            good = coordinator.history.last_good
            unseen = [each for each in coordinator.expected() if good is None or each.number > good.number]
            return not (unseen if self._keeper.outage else coordinator.expected())

        def unfreed() -> str:
            return str(self._keeper.outage or self.describe_holders(coordinator.versions()))

        self._keeper.request_round(inspect=True)
        with self._reminder.during(lambda: f"Closing waits for the last version: {unfreed()}"):
            self._wait(lambda: settled() or isinstance(self._keeper.outage, NameTaken), deadline)
        for failure in self.take_failures():
            logger.warning("%s", failure)
        coordinator.followers.end()
        coordinator.notify()
        if not self._wait_for_followers(deadline):
            return False
        self._holds.give_up_all()
        coordinator.release(None)

        def over() -> bool:
            return bool(not coordinator.versions() or self._keeper.outage or self._control.round_trips.latest > BRIEF)

        with self._reminder.during(lambda: f"Closing waits for {unfreed()}"):
            self._wait(over, deadline)
        if coordinator.versions():
            logger.warning("Closing with versions still in use: %s", unfreed())
        return True

    def _wait_for_followers(self, deadline: Deadline) -> bool:
        """Until they have the last version, or the time is up. Returns false as soon as one has read a checkpoint."""
        followers = self._coordinator.followers
        unfinished = followers.unfinished
        before = followers.checkpoints_done()

        def has_moved_on() -> bool:
            return any(done > before.get(name, done) for name, done in followers.checkpoints_done().items())

        with self._reminder.during(lambda: f"Closing waits for {listing(unfinished())} to install the last version"):
            self._wait(lambda: not unfinished() or has_moved_on(), deadline)
        if late := unfinished():
            if has_moved_on() and deadline.left():
                return False
            logger.warning("Closing after %g s, before %s had the last version", deadline.seconds, listing(late))
        return True
