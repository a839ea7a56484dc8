"""Rank 0's dealings with the control plane, on a thread of their own, so that no step waits for them."""

import logging
import queue
import threading
import time

from mx_plugins.errors import ConfigError, MxError, describe
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.timing import Deadline
from mx_plugins.publish.blame import rank_list
from mx_plugins.publish.coordinator import Coordinator
from mx_plugins.publish.rank_calls import RankCalls
from mx_plugins.publish.run_record import RunRecord
from mx_plugins.publish.versions import PENDING, UNFREED, Retirer, State, Version

logger = logging.getLogger(__name__)

RETRY_SECONDS = 0.2
"""Between looks at a lease, a reader's hold, or a control plane that is down."""
FAULT_SECONDS = 2.0
"""How long a failed version waits for the other ranks, so that its error can name all that failed."""


class Keeper:
    """Creates versions ahead of their use, retires old ones, proves buffers free, and repairs what outages leave.

    It has no say in what happens: it reads the coordinator's versions, makes the calls that their states ask for, and
    reports back. `interval` is the time between inspections, which find what nobody reported.
    """

    def __init__(
        self, coordinator: Coordinator, record: RunRecord, ranks: RankCalls, interval: float, timeout: float
    ) -> None:
        self.outage: MxError | None = None
        """Why the last round failed, if it did."""
        self._coordinator = coordinator
        self._record = record
        self._control = record.control
        self._ranks = ranks
        self._interval = interval
        self._timeout = timeout
        self._inspection = Deadline(interval)
        self._requests: queue.SimpleQueue[tuple[threading.Event, bool]] = queue.SimpleQueue()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mx-keeper", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def request_round(self, *, inspect: bool = False) -> threading.Event:
        """Returns an event that is set, and the coordinator notified, once a round that begins after now has ended."""
        done = threading.Event()
        self._requests.put((done, inspect))
        self._coordinator.has_chores.set()
        return done

    def stop(self) -> None:
        """It ends after the call that it is in, which closing the control connection cuts short."""
        self._stopped.set()
        self._coordinator.has_chores.set()

    @property
    def stopped(self) -> bool:
        return self._stopped.is_set()

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _run(self) -> None:
        chores = self._coordinator.has_chores
        while not self._stopped.is_set():
            chores.clear()
            requests = [self._requests.get() for _ in range(self._requests.qsize())]
            inspect = any(wanted for _, wanted in requests) or not self._inspection.left()
            self.do_round(inspect=inspect, asked=bool(requests))
            with self._coordinator.changed:
                for done, _ in requests:
                    done.set()
                self._coordinator.changed.notify_all()
            if self.outage:
                self._stopped.wait(RETRY_SECONDS)
            elif self._coordinator.sweep() or self._coordinator.versions(State.LEASED):
                chores.wait(RETRY_SECONDS)
            elif not self._stopped.is_set():
                chores.wait(self._inspection.left())

    def do_round(self, *, inspect: bool, asked: bool = True) -> None:
        """Do whatever is due. `asked` tells that a publish is short of a buffer."""
        try:
            inspect |= self._conclude_failures() or self.outage is not None
            if inspect:
                self._inspect()
            if inspect or asked:
                self._look_for_releases()
            self._coordinator.sweep()
            self._free()
            self._coordinator.reissue()
            for version in self._coordinator.versions(State.UNOFFERED):
                self._offer(version)
            self.prepare_ids()
            self.outage = None
        except Exception as error:  # Nothing would ever recover without this thread.
            news = str(error) != str(self.outage) and not self._stopped.is_set()
            if news and (isinstance(error, ConfigError) or not isinstance(error, MxError)):
                logger.warning("Publishing has stopped for now: %s", describe(error))
            self.outage = error if isinstance(error, MxError) else MxError(describe(error))

    def prepare_ids(self) -> None:
        """One for each buffer."""
        coordinator = self._coordinator
        while len(coordinator.spare_ids()) < coordinator.buffers and not self._stopped.is_set():
            coordinator.add_spare_id(self._record.create_version(self.unretired_ids()))
            coordinator.reissue()

    def unretired_ids(self) -> list[str]:
        with self._coordinator.changed:
            versions = self._coordinator.versions(*PENDING, State.READY, State.WITHDRAWN)
            return [version.version_id for version in versions] + self._coordinator.spare_ids()

    def _conclude_failures(self) -> bool:
        """Returns whether a rank blamed the control plane."""
        blamed = False
        for version in self._coordinator.versions(State.FAILING):
            blamed |= any(fault.lost for fault in version.faults.values())
            self._coordinator.conclude(version.version_id, self._ranks.staged(version.number, FAULT_SECONDS).faults)
        return blamed

    def _inspect(self) -> None:
        """Repair what lost calls, a restarted control plane or a rival job leave behind."""
        self._inspection = Deadline(self._interval)
        if not self._record.is_intact():
            self._record.take_back(self._coordinator.drop_spare_ids())
            for version in self._coordinator.versions(State.READY):
                self._check_kept(version)
            if not self._stopped.is_set():
                self._record.announce_again()
        for version in self._coordinator.versions(State.COPYING, State.STAGING):
            self._look_into(version)

    def _check_kept(self, version: Version) -> pb.Version | None:
        record = self._control.version(version.version_id)
        if record is None or record.state == pb.RELEASING:
            self._coordinator.note_lost(version.version_id, "it was lost or retired before it was complete")
        return record

    def _look_into(self, version: Version) -> None:
        record = self._check_kept(version)
        if record is not None and record.state == pb.READY:
            self._coordinator.note_ready(version.version_id)
        elif self._is_overdue(version):
            self._give_up(version, self._record.missing_ranks(version.version_id))
        elif time.monotonic() - version.started > self._interval:
            self._coordinator.note_stuck(version.version_id)

    def _is_overdue(self, version: Version) -> bool:
        return time.monotonic() - version.started > self._timeout

    def _give_up(self, version: Version, late: list[int]) -> None:
        self._coordinator.abandon(version.version_id, f"waited {self._timeout:g} s for {rank_list(late)}")

    def _look_for_releases(self) -> None:
        for version in self._coordinator.versions(State.READY):
            if version.retirer is Retirer.DRIVER:
                self._check_kept(version)

    def _free(self) -> None:
        for version in self._coordinator.versions(*UNFREED):
            if version.state is State.WITHDRAWN:
                self._control.retire(version.version_id)
                self._coordinator.note_retired(version.version_id)
            self._coordinator.note_leases(version.version_id, leased=self._record.is_leased(version.version_id))

    def _offer(self, version: Version) -> None:
        """Nothing is displaced until every rank has good bytes, so a move leaves a gap of one local copy."""
        faults, unfinished = self._ranks.staged(version.number, RETRY_SECONDS)
        if faults:
            self._coordinator.conclude(version.version_id, faults)
            return
        if unfinished:
            if self._is_overdue(version):
                self._give_up(version, unfinished)
            self._stopped.wait(RETRY_SECONDS / 4)  # A rank that cannot be reached answers at once.
            self._coordinator.has_chores.set()
            return
        if version.move_to is not None:
            self._coordinator.make_room(version)
            self._free()
        buffer = self._coordinator.destination(version.version_id)
        if buffer is None:
            return
        if faults := self._ranks.offer(version.number, version.version_id, buffer):
            self._coordinator.conclude(version.version_id, faults)
            if lost := [fault.message for fault in faults.values() if fault.lost]:
                raise MxError(lost[0])
        else:
            self._coordinator.note_ready(version.version_id, buffer)
