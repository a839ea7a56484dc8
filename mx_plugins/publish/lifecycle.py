"""Rank 0's part: creating versions, and proving a buffer free of readers before it is used again."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress

from mx_plugins.errors import ConfigError, MxError, PublishError, WaitTimeout, listing
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol import runs
from mx_plugins.protocol.control import CALL_TIMEOUT, Control
from mx_plugins.protocol.rpc import Code, RpcError
from mx_plugins.protocol.timing import Deadline
from mx_plugins.publish.board import Board, Version

STEP_BUDGET = 0.25
"""The seconds that a step gives each control call. After a miss, steps make none until a heartbeat gets through."""
BRIEF_BUDGET = 2.0
"""How long a publish that waits for readers, but is not patient, waits for the control plane."""


class Busy(PublishError):
    """No version can be started just now."""


class Lifecycle:
    """`workers` maps each slot to the rank and worker id of one rank that serves it."""

    def __init__(
        self,
        control: Control,
        board: Board,
        endpoint: str,
        workers: Mapping[str, tuple[int, str]],
        buffers: int,
        timeout: float,
    ) -> None:
        self._control, self._board, self._endpoint, self._workers = control, board, endpoint, workers
        self._slots = sorted(workers)
        board.slots = {slot: rank for slot, (rank, _) in workers.items()}
        self._buffers: list[Version | None] = [None] * buffers
        self._created = 0
        self._outage: MxError | None = None
        self._closed, self._timeout = False, timeout
        self._run = runs.announce(control, board.run_id, endpoint, 0, timeout)
        self.last: Version | None = None

    def _in_use(self) -> list[Version]:
        return [version for version in self._buffers if version and not version.freed]

    def unretired(self) -> list[Version]:
        return [version for version in self._in_use() if not version.retired]

    def start_now(self, step: int, given: str | None = None) -> tuple[Version, int]:
        """Create a version, or adopt the one that an orchestrator has `given`, in the first free buffer."""
        if (outage := self._outage) is None:
            try:
                return self._start(step, given, STEP_BUDGET)
            except RpcError as error:
                outage = self._outage = error
        raise Busy(str(outage))

    def start(self, step: int, given: str | None, deadline: Deadline, *, patient: bool) -> tuple[Version, int]:
        """Like `start_now`, but waits: for the previous version, so that its buffer can be reused, then for any.

        Only if `patient` does it also wait out a control plane that is down.
        """
        self.wait_until_settled(deadline)
        obstacle: MxError
        grace = Deadline(math.inf if patient else BRIEF_BUDGET)
        for _ in deadline.attempts():
            try:
                return self._start(
                    step, given, max(deadline.left(CALL_TIMEOUT if patient else BRIEF_BUDGET), STEP_BUDGET)
                )
            except Busy as error:
                obstacle = error
            except RpcError as error:
                if not grace.left():
                    raise PublishError(f"step {step} was not published: {error}") from None
                obstacle = error
        raise WaitTimeout(f"waited {deadline.seconds:g} s to publish step {step}: {obstacle}")

    def wait_until_settled(self, deadline: Deadline) -> None:
        self._board.wait(lambda: all(version.settled for version in self._in_use()), deadline)

    def has_published(self, step: int, deadline: Deadline) -> bool:
        if self.last is None or self.last.step != step:
            return False
        self.wait_until_settled(deadline)
        with suppress(RpcError):
            self._check_kept(self.last, BRIEF_BUDGET)
        return not self.last.error

    def _check_kept(self, version: Version, timeout: float) -> None:
        if not version.error:
            record = self._control.version(version.version_id, timeout)
            if record is None or (record.state == pb.RELEASING and not (version.withdrawn or version.given)):
                self._board.lose(version, "the control plane has lost it")

    def _start(self, step: int, given: str | None, timeout: float) -> tuple[Version, int]:
        if isinstance(self._outage, ConfigError):
            raise Busy(str(self._outage))
        if given is not None:
            self._check_given(given, timeout)
        free = (index for index, old in enumerate(self._buffers) if old is None or self._try_free(old, timeout))
        buffer = next(free, None)
        if buffer is None:
            raise Busy(f"every buffer is busy, with {listing(map(self._board.holder, self._in_use()))}")
        number = self.last.number + 1 if self.last else 1
        version = Version(number, given or self._create(step, timeout), step, given=given is not None)
        self._board.add(version)
        self._buffers[buffer] = self.last = version
        return version, buffer

    def _create(self, step: int, timeout: float) -> str:
        """The numbers in ids have no gaps, so that a later run can find this one's last version."""
        beside = [int(each.version_id.rpartition("/")[2]) for each in self.unretired() if not each.given]
        while True:
            key = runs.Key(self._board.run_id, self._created + 1, step, beside)
            uid = runs.version_id(self._control.model_name, key.run_id, key.number)
            try:
                self._control.create_version(uid, str(key), self._slots, timeout)
                self._created = key.number
                return uid
            except RpcError as error:
                if error.code is not Code.ALREADY_EXISTS:
                    raise
            self._control.retire(uid, timeout)  # An earlier call made it, and its answer was lost.
            self._created = key.number

    def _check_given(self, uid: str, timeout: float) -> None:
        version = self._control.version(uid, timeout)
        if version is None:
            raise ConfigError(f"the control plane at {self._control.address} has no version {uid!r}")
        if problem := self._control.unusable(version):
            raise ConfigError(problem)
        if version.state != pb.STAGING or any(each.version_id == uid for each in self._in_use()):
            raise ConfigError(f"{uid} has already been published or released; create a version for each publish")
        if differing := sorted({*version.expected_source_slots} ^ {*self._slots}):
            raise ConfigError(
                f"{uid} must expect exactly the slots that bind returned, but differs in {listing(differing, 3)}"
            )

    def _try_retire(self, version: Version, timeout: float, *, anyway: bool = False) -> bool:
        """An orchestrator's good version is its own to release."""
        if version.retired:
            return True
        if version.given and not (version.error or anyway):
            record = self._control.version(version.version_id, timeout)
            if record is None or record.state == pb.RELEASING:
                version.retired = version.withdrawn = True
        elif self._board.withdraw(version):
            self._control.retire(version.version_id, timeout)
            version.retired = True
        return version.retired

    def _try_free(self, version: Version, timeout: float, *, anyway: bool = False) -> bool:
        """The control plane's only sign that a retired version has no lease is that it lets a shard be deleted."""
        if not version.freed and self._try_retire(version, timeout, anyway=anyway):
            uid, slot = version.version_id, self._slots[0]
            deleted = self._control.delete_shard(uid, slot, self._workers[slot][1], timeout)
            if deleted is None:  # That rank never recorded its shard. With no shard at all, nobody can be reading.
                shards = self._control.shards(uid, timeout)
                deleted = not shards or self._control.delete_shard(
                    uid, shards[0].source_slot_id, shards[0].worker_id, timeout
                )
            self._board.mark(version, freed=bool(deleted))
        return version.freed

    def free(self, number: int | None, deadline: Deadline) -> None:
        """Retire a version and wait for its readers, through outages. With None: all, and not through outages."""
        wanted = [version for version in self._in_use() if number in (None, version.number)]
        for _ in deadline.attempts():
            try:
                if not (busy := [each for each in wanted if not self._try_free(each, BRIEF_BUDGET, anyway=True)]):
                    return
                obstacle = listing(map(self._board.holder, busy))
            except RpcError as error:
                if number is None:
                    raise
                obstacle = f"the control plane: {error}"
        raise WaitTimeout(f"waited {deadline.seconds:g} s for {obstacle}")

    def maintain(self) -> None:
        """From the heartbeat: repair what lost calls, a restarted control plane or a rival job leave behind."""
        record = self._control.version(runs.record_id(self._control.model_name, self._run.number))
        ours = record and record.state != pb.RELEASING and record.idempotency_key.startswith(self._board.run_id)
        if not (ours or self._closed):
            for version in self._in_use():
                self._check_kept(version, CALL_TIMEOUT)
            try:
                self._run = runs.announce(
                    self._control, self._board.run_id, self._endpoint, self._created, self._timeout
                )
            except ConfigError as error:
                self._outage = error
                raise
        self._outage = None
        for version in self._in_use():
            if not version.settled:
                self._look_into(version)
            elif version is not self._board.newest or version.given:
                self._try_retire(version, CALL_TIMEOUT)

    def _look_into(self, version: Version) -> None:
        record = self._control.version(version.version_id)
        if record is None or record.state == pb.RELEASING:
            self._board.settle(version, "it was lost or retired before it was complete", lost=record is None)
        elif record.state == pb.READY:
            self._board.settle(version)
        elif time.monotonic() - version.created > self._timeout:
            late = self._control.missing_slots(version.version_id, self._board.slots)
            self._board.settle(version, f"waited {self._timeout:g} s for ranks {listing(late.values())}")

    def close(self) -> None:
        """Leave nothing READY, and mark the run as over."""
        self._closed = True
        for version in self._in_use():
            self._control.retire(version.version_id, 1.0)
        self._control.retire(runs.record_id(self._control.model_name, self._run.number), 1.0)
