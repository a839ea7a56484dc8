"""Reading one version: its lease, the choice among each slot's replicas, and the proof that the bytes are its own."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from mx_plugins.errors import PullError, WaitTimeout, listing
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.control import CALL_TIMEOUT, Control
from mx_plugins.protocol.rpc import RpcError
from mx_plugins.protocol.timing import Deadline
from mx_plugins.subscribe.catalog import Catalog, SlotTable
from mx_plugins.subscribe.deltas import Deltas, Earlier
from mx_plugins.subscribe.landing import Landing, Streams
from mx_plugins.subscribe.lease import Lease
from mx_plugins.subscribe.peers import Leg, Peers, Timing, Wanted
from mx_plugins.subscribe.portion import Portion
from mx_plugins.subscribe.ranks import SourceError, rank_name
from mx_plugins.subscribe.run_client import HOLD, Offer
from mx_plugins.subscribe.targets import Target, Targets
from mx_plugins.subscribe.worker import Job
from mx_plugins.transport.base import ReadError

T = TypeVar("T")

DIRECT_GRACE = 2.0
"""Seconds for which a direct read goes on after an interrupt, since stopping it leaves the target mixed."""
_SLOW_READ = 1.0
"""Stopping a read costs the connections and the plans, so one that takes less than this is left to end."""


class _LateTarget(WaitTimeout, PullError):
    """The read's time ran out on the caller's thread, as in a process that was frozen. A `follow` tries again."""


class RetiredError(PullError):
    """The version was retired before it could be leased."""


@dataclass(frozen=True)
class Arrived:
    """Bytes that the ranks have vouched for. `tensors` hold them after `landing.install()`."""

    landing: Landing
    tensors: Mapping[str, torch.Tensor]


class Session:
    """One version, from `open` until `finish` or `abort`. Nothing read may be installed before `finish` returns.

    Args:
        job: Through which it waits.
        offer: The version.
        timeout: For each read.
        control: The reader's connection to the control plane.
        lease: The reader's, which its heartbeat renews.
        peers: The reader's connections and plans.
    """

    def __init__(
        self, job: Job[Any], offer: Offer, timeout: float, control: Control, lease: Lease, peers: Peers
    ) -> None:
        self.job = job
        self.offer = offer
        """After a read it has the run and the step, also for a version that was asked for by id."""
        self.peers = peers
        self.deltas = Deltas(job, peers, self._timeout_of)
        self.wrote_target = False
        """The transport may have written to the caller's own tensors."""
        self._timeout = timeout
        self._call_timeout = min(timeout, CALL_TIMEOUT)
        self._patience = min(timeout / 4, 10.0)
        """Seconds of silence after which a rank that has a mirror is given up."""
        self._control = control
        self._lease = lease
        self._lease_held: bool | None = None
        """Once it is released: whether it lived without a break."""
        self._created_at: int | None = None
        """Set if someone else named the version, and so could make another under the same id."""
        self._replicas: list[list[pb.Shard]] = []
        """For each slot, those not yet given up, the favourite first."""
        self._mirrored: set[str] = set()
        self._deadline = Deadline(timeout)

    def open(self) -> None:
        """Take the lease, and learn which ranks serve the version."""
        offer = self.offer
        control = self._control
        retired = RetiredError(f"{offer.version_id} has been retired; only a run's newest version is sure to be kept")
        self.job.begin_wait(f"a lease on {offer.version_id} from the control plane at {control.address}")
        if not self._lease.take(offer.version_id, self._call_timeout):
            raise retired
        self._lease.keep_for(self._timeout)
        slots = offer.slots
        if not slots or not offer.version_id.startswith(f"{control.model_name}/{offer.run_id}/"):
            version = control.version(offer.version_id, self._call_timeout)
            if version is None:
                raise retired
            slots = version.expected_source_slots
            self._created_at = version.created_at_unix_ms
        self._sort_replicas(slots, offer.shards or control.shards(offer.version_id, self._call_timeout))

    def _sort_replicas(self, slots: Sequence[str], shards: Sequence[pb.Shard]) -> None:
        by_slot = defaultdict(list)
        # Each reader favours its own replica of a slot, which spreads the load.
        for shard in sorted(shards, key=lambda shard: hash((self._control.worker_id, shard.worker_id))):
            by_slot[shard.source_slot_id].append(shard)
        if missing := [slot for slot in slots if slot not in by_slot]:
            raise PullError(f"{self.offer.version_id} has no shard for {listing(missing, 2)}")
        self._replicas = [by_slot[slot] for slot in slots]
        self._mirrored = {slot for slot in slots if len(by_slot[slot]) > 1}

    @property
    def shards(self) -> list[pb.Shard]:
        """The replica of each slot that is read."""
        return [replicas[0] for replicas in self._replicas]

    def targets(self, into: Target) -> Targets:
        """What `into` shows now, as the caller's thread sees it. It may have moved during the wait for a version."""
        self.job.begin_wait("into= to list its tensors")
        try:
            return self.job.on_caller(lambda: Targets(into), self._deadline)
        except WaitTimeout as error:
            raise _LateTarget(str(error)) from None

    def tables(self) -> list[SlotTable]:
        """The manifest of each slot."""
        return self._with_failover(lambda: self.peers.load(self.job, self.shards, self._timeout_of))

    def catalog(self) -> Catalog:
        """What the version holds."""
        self.tables()
        return self.peers.catalog

    def read(
        self,
        wanted: Wanted,
        *,
        direct: bool = False,
        streams: Streams | None = None,
        last: bool = False,
        earlier: Earlier | None = None,
    ) -> Arrived:
        """Read from one replica of each slot, and check that the target can hold what came.

        Args:
            wanted: What to read.
            direct: Let bytes land in the caller's own tensors.
            streams: The caller's, which a direct read waits for.
            last: No read follows, so the lease may go as soon as the bytes are here.
            earlier: For new tensors, a version that a delta could start from.
        """
        return self._with_failover(lambda: self._read(wanted, direct, streams or {}, last, earlier))

    def prefetch_portions(self, portions: Sequence[Portion]) -> list[Landing]:
        """Plan for each portion, and do all that leaves its slices alone. Returns their landings.

        They are then ready to be installed, except for direct ones, which are only planned and checked.
        """

        def fetch() -> list[Landing]:
            tables = self.peers.load(self.job, self.shards, self._timeout_of)
            routes = self.peers.portion_routes(tables[0].header.transport, portions)
            for portion, route in zip(portions, routes, strict=True):
                if route.landing.has_checks or not portion.direct:
                    self._transfer(route.to_scratch, tables)
                    route.landing.check()
                if portion.direct:
                    route.release()
            landings = [route.landing for route in routes]
            self._confirm({slot for landing in landings for slot in landing.slots}, last=False)
            return landings

        return self._with_failover(fetch)

    def fill_portions(self, portions: Sequence[Portion], wanted: Sequence[int], filled: Callable[[int], None]) -> None:
        """Read direct portions into their slices, one after another. After an error the slices may hold anything.

        Args:
            portions: As they were given to `prefetch_portions`.
            wanted: The indices of those to fill now.
            filled: Called with each index, before the next portion may overwrite memory that the two share.
        """

        def fill() -> None:
            tables = self.peers.load(self.job, self.shards, self._timeout_of)
            routes = self.peers.portion_routes(tables[0].header.transport, portions)
            for number in wanted:
                route = routes[number]
                self._transfer(route.to_scratch, tables)
                self._transfer(route.to_slices, tables)
                route.release()  # The scratch memory is shared, and the slices may get other pages after a sleep.
                route.landing.install()
                filled(number)
            self._confirm({slot for number in wanted for slot in routes[number].landing.slots}, last=False)

        self._with_failover(fill)

    def _with_failover(self, action: Callable[[], T]) -> T:
        """Call `action`, and again without each replica that it blames."""
        self._deadline = Deadline(self._timeout)
        self._lease.keep_for(self._timeout)
        while True:
            try:
                return action()
            except SourceError as error:
                self.deltas.forget_unconfirmed()
                slot = error.shard.source_slot_id
                if slot not in self._mirrored or not self._deadline.left():
                    raise
                replicas = self._replicas[self.shards.index(error.shard)]
                del replicas[0]
                if len(replicas) == 1:
                    self._mirrored.remove(slot)

    def _timeout_of(self, shard: pb.Shard) -> float:
        longest = self._patience if shard.source_slot_id in self._mirrored else 3600.0
        return max(self._deadline.left(longest), 0.25)

    def _read(self, wanted: Wanted, direct: bool, streams: Streams, last: bool, earlier: Earlier | None) -> Arrived:
        tables = self.peers.load(self.job, self.shards, self._timeout_of)
        route = self.peers.route(tables[0].header.transport, wanted, direct)
        landing = route.landing
        if earlier and route.host_tensors:
            self.deltas.recall(route, tables, earlier)
        self._transfer(route.to_scratch, tables)
        if route.host_tensors:
            self._transfer(route.to_slices, tables)
            self._confirm(landing.slots, last)
            return Arrived(landing, route.host_tensors.lend())

        assert isinstance(wanted, Targets)
        if landing.has_checks or not landing.written_directly:
            self._confirm(landing.slots, last and not landing.written_directly)
            landing.check()
        if landing.written_directly:
            landing.wait_for(streams)
            self.job.commit(DIRECT_GRACE)
            self.wrote_target = True
            self._transfer(route.to_slices, tables)
            # The caller may free this memory and get other pages at the same address, which nothing here could see.
            route.to_slices.release()
            self._confirm(landing.slots, last)
        return Arrived(landing, wanted.tensors)

    def _transfer(self, leg: Leg, tables: Sequence[SlotTable]) -> None:
        self.job.check()
        self.deltas.update(leg, tables, self.shards, self._deadline, lambda slots: self._read_slots(leg, tables, slots))

    def _read_slots(self, leg: Leg, tables: Sequence[SlotTable], slots: set[int]) -> Timing:
        by_agent = {table.header.agent_name: shard for table, shard in zip(tables, self.shards, strict=True)}
        self.job.check()
        self.job.begin_wait(f"the bytes of {self.offer.version_id}")
        try:
            return leg.read(tables, slots, self._watch(by_agent))
        except BaseException as error:
            self.peers.disconnect()
            if isinstance(error, ReadError):
                raise SourceError(by_agent[error.peer], error) from None
            raise

    def _watch(self, by_agent: Mapping[str, pb.Shard]) -> Callable[[str], None]:
        """What the transport calls, from any of its threads, while a rank keeps it waiting."""
        interval = min(_SLOW_READ, self._patience)
        looked = time.monotonic()

        def waiting(agent: str) -> None:
            nonlocal looked
            if not self._deadline.left():
                raise ReadError(agent, f"it did not finish sending within {self._timeout:g} s")
            if time.monotonic() - looked < interval:
                return
            looked = time.monotonic()
            shard = by_agent[agent]
            self.job.check()
            self.job.waiting_for = f"the bytes of {shard.version_id} from {rank_name(shard)}"
            if shard.source_slot_id in self._mirrored:  # A frozen rank looks like a slow one to the transport.
                self.peers.ranks.check_alive(shard, self._patience)

        return waiting

    def _confirm(self, slots: set[int], last: bool) -> None:
        shards = self.shards
        served = [shards[slot] for slot in sorted(slots)] or shards[:1]
        # Without a lease, only rank 0's hold keeps the ranks vouching, and no mirror could be read instead.
        still_held = self.offer.held_until - time.monotonic() > HOLD / 2
        meanwhile = self._release if last and still_held and not self._mirrored else None
        answer = self.peers.ranks.confirm(self.job, served, self._timeout_of, meanwhile)
        self.deltas.confirmed(answer)
        if answer is not None and answer.HasField("step") and self.offer.run_id is None:
            self.offer = replace(self.offer, run_id=answer.run_id, step=answer.step)

    def _release(self) -> None:
        if self._lease_held is None:
            self.job.begin_wait(f"the control plane at {self._control.address} to end a lease")
            self._lease_held = self._lease.release(self._call_timeout)

    def finish(self) -> None:
        """Give up the lease. Raises unless it lived without a break."""
        self._release()
        version_id = self.offer.version_id
        whole = self._lease_held
        if whole and self._created_at is not None:
            version = self._control.version(version_id, self._call_timeout)
            whole = version is not None and version.created_at_unix_ms == self._created_at
        if not whole:
            raise PullError(f"the lease on {version_id} ran out during the read, so the bytes read cannot be trusted")

    def abort(self) -> None:
        with suppress(RpcError):
            self._lease.release(1.0)
