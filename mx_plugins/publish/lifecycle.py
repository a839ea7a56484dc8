"""Rank 0's part: creating versions, and proving a buffer free of readers before it is used again."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from mx_plugins.errors import PublishError, WaitTimeout, listing
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol import runs
from mx_plugins.protocol.control import CALL_TIMEOUT, Control
from mx_plugins.protocol.rpc import RpcError
from mx_plugins.protocol.timing import Deadline
from mx_plugins.publish.board import Board, Version

STEP_BUDGET = 0.25
"""The seconds that a step gives each control call. After a miss, steps make none until a heartbeat gets through."""


class Busy(PublishError):
    """No version can be started just now."""


class Lifecycle:
    """`workers` maps each slot to the rank and worker id of one rank that serves it."""

    def __init__(
        self, control: Control, board: Board, endpoint: str, workers: Mapping[str, tuple[int, str]], buffers: int
    ) -> None:
        self._control, self._board, self._endpoint, self._workers = control, board, endpoint, workers
        self._slots = sorted(workers)
        self._buffers: list[Version | None] = [None] * buffers
        self._count = 0
        self._outage: RpcError | None = None
        self._run = runs.announce(control, board.run_id, endpoint)
        self.last: Version | None = None

    def _in_use(self) -> list[Version]:
        return [version for version in self._buffers if version and not version.freed]

    def start_now(self, step: int) -> tuple[Version, int]:
        """Create a version in the first free buffer, or raise `Busy`."""
        if self._outage is None:
            try:
                return self._start(step, STEP_BUDGET)
            except RpcError as error:
                self._outage = error
        raise Busy(str(self._outage))

    def start(self, step: int, deadline: Deadline) -> tuple[Version, int]:
        """Like `start_now`, but waits: for the previous version, so that its buffer can be reused, then for any."""
        self.wait_until_settled(deadline)
        for _ in deadline.attempts():
            try:
                return self._start(step, max(deadline.left(CALL_TIMEOUT), STEP_BUDGET))
            except (Busy, RpcError) as error:
                obstacle = error
        raise WaitTimeout(f"waited {deadline.seconds:g} s to publish step {step}: {obstacle}")

    def wait_until_settled(self, deadline: Deadline) -> None:
        self._board.wait(lambda: all(version.settled for version in self._in_use()), deadline)

    def has_published(self, step: int, deadline: Deadline) -> bool:
        if self.last is None or self.last.step != step:
            return False
        self.wait_until_settled(deadline)
        with suppress(RpcError):
            self._check_kept(self.last)
        return not self.last.error

    def _check_kept(self, version: Version) -> None:
        if not version.error and self._control.version(version.version_id) is None:
            self._board.lose(version, "the control plane has lost it")

    def _start(self, step: int, timeout: float) -> tuple[Version, int]:
        free = (index for index, old in enumerate(self._buffers) if old is None or self._try_free(old, timeout))
        buffer = next(free, None)
        if buffer is None:
            raise Busy(f"every buffer is busy, with {listing(map(self._board.holder, self._in_use()))}")
        self._count += 1
        run_id, number = self._board.run_id, self._count
        version = Version(number, runs.version_id(self._control.model_name, run_id, number), step)
        self._control.create_version(version.version_id, runs.version_key(run_id, number, step), self._slots, timeout)
        self._board.add(version)
        self._buffers[buffer] = self.last = version
        return version, buffer

    def _try_retire(self, version: Version, timeout: float) -> bool:
        if not version.retired and self._board.withdraw(version):
            self._control.retire(version.version_id, timeout)
            version.retired = True
        return version.retired

    def _try_free(self, version: Version, timeout: float) -> bool:
        """The control plane's only sign that a retired version has no lease is that it lets a shard be deleted."""
        if not version.freed and self._try_retire(version, timeout):
            uid, slot = version.version_id, self._slots[0]
            deleted = self._control.delete_shard(uid, slot, self._workers[slot][1], timeout)
            if deleted is None:  # That rank never recorded its shard. With no shard at all, nobody can be reading.
                shards = self._control.shards(uid, timeout)
                deleted = not shards or self._control.delete_shard(
                    uid, shards[0].source_slot_id, shards[0].worker_id, timeout
                )
            if deleted:
                self._board.mark_freed(version)
        return version.freed

    def free(self, numbers: Sequence[int] | None, deadline: Deadline) -> None:
        """Retire these versions, or all, and wait until no reader is left on them."""
        for _ in deadline.attempts():
            wanted = [version for version in self._in_use() if numbers is None or version.number in numbers]
            if not (busy := [version for version in wanted if not self._try_free(version, CALL_TIMEOUT)]):
                return
        raise WaitTimeout(f"waited {deadline.seconds:g} s for {listing(map(self._board.holder, busy))}")

    def maintain(self, timeout: float) -> None:
        """From the heartbeat: repair what lost calls and a restarted control plane leave behind."""
        if self._control.version(runs.record_id(self._control.model_name, self._run.number)) is None:
            for version in self._in_use():
                self._check_kept(version)
            self._run = runs.announce(self._control, self._board.run_id, self._endpoint)
        self._outage = None
        for version in self._in_use():
            if not version.settled:
                self._look_into(version, timeout)
            elif version is not self._board.newest:
                self._try_retire(version, CALL_TIMEOUT)

    def _look_into(self, version: Version, timeout: float) -> None:
        record = self._control.version(version.version_id)
        if record is None or record.state == pb.RELEASING:
            self._board.settle(version, "the control plane lost it, or it was retired, before it was complete")
        elif record.state == pb.READY:
            self._board.settle(version)
        elif time.monotonic() - version.created > timeout:
            self._board.settle(
                version, f"waited {timeout:g} s for ranks {listing(self.missing_ranks(version.version_id))}"
            )

    def missing_ranks(self, version_id: str) -> list[int]:
        present = {shard.source_slot_id for shard in self._control.shards(version_id)}
        return sorted(rank for slot, (rank, _) in self._workers.items() if slot not in present)

    def close(self) -> None:
        """Leave nothing READY, and mark the run as over."""
        for version in self._in_use():
            self._control.retire(version.version_id, 1.0)
        self._control.retire(runs.record_id(self._control.model_name, self._run.number), 1.0)
