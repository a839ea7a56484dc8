"""Rank 0's versions and buffers. The coordinator is their only owner: it decides every change, and makes no call."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from mx_plugins.publish.blame import by_rank
from mx_plugins.publish.checkpoints import Checkpoints
from mx_plugins.publish.followers import Followers
from mx_plugins.publish.history import History
from mx_plugins.publish.versions import (
    PENDING,
    UNFREED,
    Fault,
    Reason,
    Request,
    Retirer,
    State,
    Version,
)


class Coordinator:
    """Keeps the last good version READY until a later one is, and hands out a buffer only when no lease is left on it.

    The training thread starts versions, the ranks settle them, and the keeper does what they need of the control plane.
    Every method takes the one lock, `changed`. Callers that need several answers to agree may hold it themselves.
    """

    def __init__(self, buffers: int, no_checkpoints: str = "") -> None:
        self.changed = threading.Condition()
        self.has_chores = threading.Event()
        """Wakes the keeper."""
        self.checkpoints = Checkpoints(no_checkpoints)
        self.followers = Followers(self.changed, self._hold_released, self.checkpoints)
        self.history = History()
        self.buffers = buffers
        self.manifests_as_bound = True
        self._versions: dict[str, Version] = {}
        """By id: those that are not FREED, oldest first."""
        self._spare_ids: deque[str] = deque()
        """Of versions that the keeper has created ahead of their use."""
        self._owed: list[Version] = []
        """Versions that were retired or lost while their bytes are wanted. They keep their buffers, for new ids."""
        self._stock_buffer: int | None = None
        self._watchers: set[Callable[[], None]] = set()

    def versions(self, *states: State) -> list[Version]:
        """Those in these states, or all that are not FREED."""
        with self.changed:
            return [each for each in self._versions.values() if not states or each.state in states]

    def expected(self) -> list[Version]:
        """Those that are on their way to READY, if need be under a new id."""
        with self.changed:
            return self.versions(*PENDING) + self._owed

    def watch(self, watcher: Callable[[], None]) -> None:
        """Call `watcher` at each `notify`, until `unwatch`. It must not wait."""
        with self.changed:
            self._watchers.add(watcher)

    def unwatch(self, watcher: Callable[[], None]) -> None:
        with self.changed:
            self._watchers.discard(watcher)

    def notify(self) -> None:
        """Wake all who wait. Every change of a version does."""
        with self.changed:
            self.changed.notify_all()
            for watcher in self._watchers:
                watcher()

    # Starting a version.

    def has_id_for(self, request: Request) -> bool:
        return bool(request.driver_version or self._spare_ids)

    def free_buffer(self) -> int | None:
        """The one that stock readers have planned for, or else the first."""
        with self.changed:
            used = {buffer for each in self.versions() + self._owed for buffer in (*each.occupied, each.move_to)}
            free = [buffer for buffer in range(self.buffers) if buffer not in used]
            return self._stock_buffer if self._stock_buffer in free else next(iter(free), None)

    def start(self, request: Request) -> Version | None:
        """A new version in a free buffer, if there is one and an id for it."""
        with self.changed:
            buffer = self.free_buffer()
            if buffer is None or not self.has_id_for(request):
                return None
            version = self._new_version(request, buffer)
            required = request.reason is not Reason.STEP and not request.driver_version
            insist = required or self._leaves_nothing_ready(version)
            move_to = None if self._stock_buffer == buffer else self._stock_buffer
            return self._store(replace(version, move_to=move_to, insist=insist))

    def refuse(self, request: Request, faults: Mapping[int, Fault]) -> Version | None:
        """A new version that has failed already, if there is an id for it. It takes no buffer."""
        with self.changed:
            if not self.has_id_for(request):
                return None
            return self._fail(self._new_version(request, None), by_rank(_messages(faults)))

    def _new_version(self, request: Request, buffer: int | None) -> Version:
        version = Version(
            version_id=request.driver_version or self._spare_ids.popleft(),
            snapshot=self.history.next_snapshot(request.step),
            state=State.COPYING,
            buffer=buffer,
            retirer=Retirer.DRIVER if request.driver_version else Retirer.RUN,
        )
        self.checkpoints.assign(version.number)
        self.followers.expect(version)
        if not self._spare_ids:
            self.has_chores.set()
        return version

    def overwritable(self) -> Version | None:
        """The READY version whose buffer could be had, as far as rank 0 knows, if nothing else is on its way."""
        with self.changed:
            if self.expected():
                return None
            return next((each for each in self.versions(State.READY) if self._may_displace(each)), None)

    def _may_displace(self, version: Version) -> bool:
        sharers = [each for each in self.versions() if version.buffer in each.occupied]
        unheld = not self.followers.is_held(version)
        return version.state is State.READY and version.retirer is Retirer.RUN and len(sharers) == 1 and unheld

    def withdraw_newest(self) -> Version | None:
        """Give up the READY version for the sake of its buffer. Unless that is then used, call `restore`."""
        with self.changed:
            version = self.overwritable()
            return self._withdraw(version) if version else None

    def may_take_over(self) -> bool:
        """Whether the READY version's buffer could be had without asking the control plane for its leases.

        Only stock readers rely on a lease alone, and none can have an address without rank 0 hearing of it. Ours
        have every read confirmed, so one that rank 0 does not know of gets an error, and never a mix.
        """
        with self.changed:
            version = self.overwritable()
            if version is None or self._stock_buffer is not None:
                return False
            return not self.followers.may_be_reading(version.version_id)

    def take_over(self, request: Request) -> Version | None:
        """A new version in the READY one's buffer, if `may_take_over`."""
        with self.changed:
            newest = self.overwritable()
            if newest is None or not self.may_take_over() or not self.has_id_for(request):
                return None
            self._withdraw(replace(newest, buffer=None))
            return self.start(request)

    def restore(self, version: Version) -> None:
        """Have a withdrawn version's bytes, which are untouched, offered again under a new id."""
        with self.changed:
            self._owed.append(version)
            self.has_chores.set()

    # News from the ranks.

    def note_blocked(self, version_id: str, seconds: float) -> None:
        with self.changed:
            if version := self._versions.get(version_id):
                self._store(replace(version, trainer_seconds=seconds))

    def note_copied(self, version_id: str) -> None:
        """Rank 0 has completed and checked its own copy."""
        with self.changed:
            if version := self._find(version_id, State.COPYING):
                self._change(version, State.STAGING if version.move_to is None else State.UNOFFERED)

    def note_ready(self, version_id: str, buffer: int | None = None) -> None:
        """The control plane has every shard. `buffer` is where they are, if they may have moved."""
        with self.changed:
            if version := self._find(version_id, State.COPYING, State.STAGING, State.UNOFFERED):
                buffer = version.buffer if buffer is None else buffer
                version = self._change(version, State.READY, buffer=buffer, move_to=None, moved_to=None)
                if self.history.note_good(version):
                    self.followers.offer(version)
                self._owed = [each for each in self._owed if each.number != version.number and self._is_needed(each)]
                self.sweep()

    def note_fault(self, version_id: str, rank: int, fault: Fault) -> None:
        with self.changed:
            if version := self._find(version_id, *PENDING):
                self._change(version, State.FAILING, faults=version.faults | {rank: fault})

    def note_new_manifests(self) -> None:
        with self.changed:
            self.manifests_as_bound = False
            for version in self.versions(State.READY, State.COPYING, State.STAGING):
                self.note_lost(version.version_id, "a rank restarted its transport")

    def pin(self, version_id: str, buffer: int) -> bool:
        """A stock reader plans anew whenever addresses change, so from now on versions are served from here.

        Returns whether it may read this version, which it may not if its buffer has been taken over.
        """
        with self.changed:
            self._stock_buffer = buffer
            version = self._versions.get(version_id)
            return version is not None and buffer in version.occupied

    def release(self, number: int | None) -> None:
        """Nobody wants this snapshot any more; with None, any."""
        with self.changed:
            self._owed = [each for each in self._owed if number not in (None, each.number)]
            for version in self.versions():
                if number in (None, version.number):
                    self._store(replace(version, retirer=Retirer.NOBODY, insist=False))
            self.sweep()
            self.has_chores.set()

    def _hold_released(self, version_id: str) -> None:
        if self._find(version_id, State.READY, State.LEASED) and self._is_unwanted(self._versions[version_id]):
            self.has_chores.set()

    # For the keeper.

    def spare_ids(self) -> list[str]:
        with self.changed:
            return list(self._spare_ids)

    def add_spare_id(self, version_id: str) -> None:
        with self.changed:
            self._spare_ids.append(version_id)
            self.changed.notify_all()

    def drop_spare_ids(self) -> list[str]:
        with self.changed:
            dropped = self.spare_ids()
            self._spare_ids.clear()
            return dropped

    def sweep(self) -> bool:
        """Withdraw the unwanted versions that no reader holds. Returns whether some must wait for one."""
        with self.changed:
            unwanted = [each for each in self.versions(State.READY) if self._is_unwanted(each)]
            held = [each for each in unwanted if self.followers.is_held(each)]
            for version in unwanted:
                if version not in held:
                    self._withdraw(version)
            return bool(held)

    def _is_unwanted(self, version: Version) -> bool:
        if version.retirer is Retirer.DRIVER:
            return False
        return version.retirer is Retirer.NOBODY or self.history.is_superseded(version)

    def _is_needed(self, version: Version) -> bool:
        """Whether its bytes are worth offering again: nothing newer is READY, or it is a checkpoint that is kept."""
        return not self.history.is_superseded(version) or bool(self.followers.awaiting(version.number))

    def reissue(self) -> None:
        """Give the owed snapshots new versions, as far as there are ids."""
        with self.changed:
            while self._owed and self._spare_ids:
                version = replace(
                    self._owed.pop(0),
                    version_id=self._spare_ids.popleft(),
                    moved_to=None,
                    started=time.monotonic(),
                    insist=True,
                    faults={},
                )
                self.followers.expect(self._change(version, State.UNOFFERED))

    def note_stuck(self, version_id: str) -> None:
        """A rank's shard, or its word that it failed, has not arrived. The keeper is to ask them all."""
        with self.changed:
            if version := self._find(version_id, State.STAGING):
                self._change(version, State.UNOFFERED)

    def make_room(self, version: Version) -> None:
        """Withdraw what is READY in the buffer that a staged version is to move to, if it may be displaced."""
        with self.changed:
            if version.move_to is None or not self._find(version.version_id, State.UNOFFERED):
                return
            for other in self.versions():
                if other.buffer == version.move_to and other.number < version.number and self._may_displace(other):
                    self._withdraw(other)

    def destination(self, version_id: str) -> int | None:
        """The buffer to offer a version from, unless it has failed meanwhile."""
        with self.changed:
            version = self._find(version_id, State.UNOFFERED)
            if version is None:
                return None
            others = [each for each in self.versions() + self._owed if each.version_id != version_id]
            moves = version.move_to is not None and all(version.move_to not in each.occupied for each in others)
            insist = version.insist or self._leaves_nothing_ready(version)
            self._store(replace(version, moved_to=version.move_to if moves else None, insist=insist))
            return version.move_to if moves else version.buffer

    def _leaves_nothing_ready(self, version: Version) -> bool:
        """Whether losing it would leave the run without a version for a whole step."""
        current = [each for each in self.versions(State.READY) if not self.history.is_superseded(each)]
        return version.retirer is Retirer.RUN and bool(self.history.last_good) and not current

    def conclude(self, version_id: str, faults: Mapping[int, Fault]) -> None:
        """End a version that will not be READY, given what the ranks have said of it."""
        with self.changed:
            version = self._find(version_id, *PENDING)
            if version is None:
                return
            faults = {**faults, **version.faults}
            if all(fault.lost for fault in faults.values()):
                self.note_lost(version_id, by_rank(_messages(faults)))
            else:
                self._fail(version, by_rank(_messages(faults)))

    def abandon(self, version_id: str, error: str) -> None:
        with self.changed:
            if version := self._find(version_id, *PENDING):
                self._fail(version, error)

    def note_lost(self, version_id: str, error: str) -> None:
        """The control plane has lost a version, or someone else has retired it. Its bytes are still good."""
        with self.changed:
            version = self._find(version_id, State.READY, *PENDING)
            if version is None:
                return
            wanted = version.retirer is Retirer.RUN and self._is_needed(version)
            insist = version.insist or self.checkpoints.of_snapshot(version.number) is not None
            if wanted and (version.state is State.READY or insist):
                self.restore(self._withdraw(version))
            elif version.state is State.READY:
                self._withdraw(version)
            else:
                self._fail(version, error)

    def note_retired(self, version_id: str) -> None:
        with self.changed:
            if version := self._find(version_id, State.WITHDRAWN):
                self._change(version, State.RETIRED)

    def note_leases(self, version_id: str, *, leased: bool) -> None:
        with self.changed:
            if version := self._find(version_id, *UNFREED):
                self._change(version, State.LEASED if leased else State.FREED)

    # Every change passes through these.

    def _find(self, version_id: str, *states: State) -> Version | None:
        version = self._versions.get(version_id)
        return version if version and version.state in states else None

    def _withdraw(self, version: Version) -> Version:
        self.followers.withdraw(version.version_id)
        return self._change(version, State.WITHDRAWN, move_to=None)

    def _fail(self, version: Version, error: str) -> Version:
        version = self._withdraw(replace(version, error=error))
        self.history.note_failure(version)
        return version

    def _change(self, version: Version, state: State, **fields: Any) -> Version:
        if state in (State.UNOFFERED, State.FAILING, State.READY, State.WITHDRAWN):
            self.has_chores.set()
        return self._store(replace(version, state=state, **fields))

    def _store(self, version: Version) -> Version:
        self._versions[version.version_id] = version
        if version.state is State.FREED:
            del self._versions[version.version_id]
        self.history.record(version)
        self.notify()
        return version


def _messages(faults: Mapping[int, Fault]) -> dict[int, str]:
    return {rank: fault.message for rank, fault in faults.items()}
