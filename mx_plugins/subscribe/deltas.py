"""One session's choice between deltas and full reads, and its count of what they took."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol import run_pb2
from mx_plugins.protocol.timing import Deadline
from mx_plugins.subscribe.catalog import SlotTable
from mx_plugins.subscribe.delta_fetch import Base, DeltaFetch
from mx_plugins.subscribe.peers import Leg, Peers, Route, Timing
from mx_plugins.subscribe.ranks import Timeouts
from mx_plugins.subscribe.traffic import Traffic
from mx_plugins.subscribe.worker import Job


class Earlier(NamedTuple):
    """A version that the caller has kept elsewhere, such as on disk."""

    base: Base
    load: Callable[[Mapping[str, torch.Tensor]], bool]
    """Fills whole tensors with it, and returns whether it could."""


class Deltas:
    """A leg's memory counts as a base only from the ranks' word that its bytes are a snapshot's until its next read.

    Args:
        job: Through which it waits.
        peers: The reader's connections and plans.
        timeouts: For each call to a rank.

    Attributes:
        traffic: Of the session so far.
        snapshot: The one that the ranks have vouched for.
    """

    def __init__(self, job: Job[Any], peers: Peers, timeouts: Timeouts) -> None:
        self.traffic = Traffic()
        self.snapshot: Base | None = None
        self._job = job
        self._peers = peers
        self._timeouts = timeouts
        self._unconfirmed: list[Leg] = []
        self._told: set[str] = set()
        """The ranks that know that this reader wants deltas."""

    def _most_changed(self, tables: Sequence[SlotTable]) -> float:
        return self._peers.gauge.most_changed(tables[0].header.deltas, same_host=self._peers.on_this_host)

    def recall(self, route: Route, tables: Sequence[SlotTable], earlier: Earlier) -> None:
        """Make an earlier version the base of a route into new tensors, unless that has one or no delta would pay."""
        assert route.host_tensors
        if route.to_slices.base or route.to_scratch.base or not self._most_changed(tables):
            return
        if earlier.load(route.host_tensors.lend()):
            route.landing.uninstall()
            route.to_scratch.base = earlier.base
            route.to_slices.base = earlier.base

    def update(
        self,
        leg: Leg,
        tables: Sequence[SlotTable],
        shards: Sequence[pb.Shard],
        deadline: Deadline,
        read: Callable[[set[int]], Timing],
    ) -> None:
        """Bring a leg's memory up to the version. `read` reads the slots for which no delta would do."""
        base = leg.base
        leg.base = None
        slots = set(leg.slot_bytes)
        if base and (most_changed := self._most_changed(tables)):
            started = time.perf_counter()
            fetch = DeltaFetch(self._job, self._peers.ranks, self._timeouts, most_changed)
            self._told.update(shards[slot].manifest_endpoint for slot in slots)
            # Half of the time is kept for a full read.
            slots = fetch.run(base, leg.frames(tables), shards, leg.gpus, Deadline(deadline.left() / 2))
            self.traffic = self.traffic.plus(fetch.traffic)
            if not slots:
                self._peers.gauge.note_patch(fetch.traffic.bytes_patched, time.perf_counter() - started)
        if slots:
            nbytes = sum(leg.slot_bytes[slot] for slot in slots)
            timing = read(slots)
            self.traffic = self.traffic.plus(Traffic(bytes_read=nbytes))
            self._peers.gauge.note_read(nbytes, timing.seconds, first=timing.first)
            self._wish(tables, [shards[slot] for slot in slots])
        self._unconfirmed.append(leg)

    def _wish(self, tables: Sequence[SlotTable], shards: Sequence[pb.Shard]) -> None:
        """While the version is still held, so that the ranks can take it as the base of their first delta."""
        if tables[0].header.deltas == "auto" and (most_changed := self._most_changed(tables)):
            untold = [shard for shard in shards if shard.manifest_endpoint not in self._told]
            self._told.update(shard.manifest_endpoint for shard in untold)
            DeltaFetch(self._job, self._peers.ranks, self._timeouts, most_changed).wish(untold)

    def forget_unconfirmed(self) -> None:
        """The read has failed, and may be made again from other ranks."""
        self._unconfirmed = []

    def confirmed(self, answer: run_pb2.ServesReply | None) -> None:
        """The ranks have vouched for all that was read so far."""
        if answer is not None:
            self.snapshot = Base(answer.run_id, answer.number)
        for leg in self._unconfirmed:
            leg.base = self.snapshot
        self._unconfirmed = []
