"""What a reader keeps from one version to the next: manifests, connections, and plans with their memory."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from mx_plugins.errors import PullError
from mx_plugins.layout.bulk import paused_gc
from mx_plugins.protocol import manifest
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.subscribe.catalog import Catalog, SlotTable
from mx_plugins.subscribe.delta_fetch import Base
from mx_plugins.subscribe.delta_gauge import Gauge
from mx_plugins.subscribe.delta_plan import HeldFrame, held_frames
from mx_plugins.subscribe.host_tensors import HostTensors
from mx_plugins.subscribe.landing import Landing
from mx_plugins.subscribe.portion import Portion
from mx_plugins.subscribe.ranks import Ranks, SourceError, Timeouts
from mx_plugins.subscribe.targets import Targets
from mx_plugins.subscribe.worker import Job
from mx_plugins.transport.base import Transport
from mx_plugins.transport.registry import find_transport

Wanted = Targets | tuple[str, ...] | None
"""The caller's tensors; or new ones, for some names or for all."""

MAX_MANIFEST_BYTES = 512 << 20
"""For all of a version's manifests together."""
_PLANS_KEPT = 2
"""Enough for a reader that alternates two targets."""
_BUFFERS_KEPT = 4
"""For how many of the trainer's buffers a reader keeps manifests and prepared transfers."""


class Timing(NamedTuple):
    """How long the transport took over a read."""

    seconds: float
    first: bool
    """It was the leg's first, so it may have spent the time on connections and new pages."""


class Leg:
    """A landing's reads into scratch memory, or those into its slices, with that memory registered."""

    def __init__(self, transport: Transport, landing: Landing, *, direct: bool) -> None:
        self._transport = transport
        self._landing = landing
        self._direct = direct
        self._memory = landing.written_directly if direct else landing.scratch
        self._registered = False
        self._registration: Any = None
        self._transfers: dict[object, Any] = {}
        """By the addresses that they read from, oldest first."""
        self._first = True
        self._frames: dict[int, list[HeldFrame]] | None = None
        self.base: Base | None = None
        """The snapshot that its memory held after its last read."""
        self.gpus = landing.gpus
        self.slot_bytes = Counter[int]()
        for group in landing.span_groups(direct=direct):
            self.slot_bytes[group.slot] += int(group.nbytes.sum())

    def frames(self, tables: Sequence[SlotTable]) -> dict[int, list[HeldFrame]]:
        """By slot, the frames of a delta that cover its spans."""
        if self._frames is None:
            with paused_gc():
                self._frames = held_frames(self._landing.span_groups(direct=self._direct), tables)
        return self._frames

    def read(self, tables: Sequence[SlotTable], slots: set[int], waiting: Callable[[str], None]) -> Timing:
        """Read some of its slots in full."""
        if not self._registered:
            self._registration = self._transport.register(self._memory)
            self._registered = True
        addresses = tuple((slot, tables[slot].address_key) for slot in sorted(slots))
        if addresses not in self._transfers:
            if len(self._transfers) == _BUFFERS_KEPT:
                self._transport.release(self._transfers.pop(next(iter(self._transfers))))
            batches = self._landing.batches(tables, direct=self._direct, slots=slots)
            self._transfers[addresses] = self._transport.prepare(batches)
        started = time.perf_counter()
        self._transport.read(self._transfers[addresses], waiting)
        timing = Timing(time.perf_counter() - started, self._first)
        self._first = False
        return timing

    def release(self) -> None:
        """Give up the registration. A later read makes a new one."""
        while self._transfers:
            self._transport.release(self._transfers.popitem()[1])
        if self._registered:
            self._registered = False
            self._transport.deregister(self._registration)


@dataclass(eq=False)
class Route:
    """A cached plan, with the memory and the transfers that carry it out."""

    key: object
    """Says what it fills."""
    landing: Landing
    host_tensors: HostTensors | None
    """What it fills, if that is not the caller's own."""
    to_scratch: Leg
    to_slices: Leg

    def serves(self, key: object) -> bool:
        return self.key == key and not (self.host_tensors and self.host_tensors.in_use)

    def release(self) -> None:
        self.to_scratch.release()
        self.to_slices.release()


class Peers:
    """The trainer ranks that a reader reads from, and its plans for their layout.

    Args:
        host: This machine's address on the route to the control plane.
    """

    def __init__(self, host: str) -> None:
        self._host = host
        self._tables: dict[str, SlotTable] = {}
        """By manifest digest, least recently used first."""
        self._layout: list[bytes] = []
        self._agents: set[str] = set()
        self._routes: list[Route] = []
        """Least recently used first."""
        self._portion_routes: dict[Portion, Route] = {}
        self.catalog: Catalog
        """Of the tables that were last loaded."""
        self.ranks = Ranks()
        self.transport: Transport | None = None
        self.plans_made = 0
        self.gauge = Gauge()
        self.on_this_host = False
        """Whether every rank of the last layout is."""

    def load(self, job: Job[Any], shards: Sequence[pb.Shard], timeouts: Timeouts) -> list[SlotTable]:
        """The shards' tables, with `catalog` brought up to date."""
        self._download(job, [shard for shard in shards if shard.manifest_digest not in self._tables], timeouts)
        for shard in shards:
            self._tables[shard.manifest_digest] = self._tables.pop(shard.manifest_digest)
        while len(self._tables) > _BUFFERS_KEPT * len(shards):
            del self._tables[next(iter(self._tables))]
        tables = [self._tables[shard.manifest_digest] for shard in shards]
        agents = {table.header.agent_name for table in tables}
        layout = [table.layout_key for table in tables]
        if self._agents.isdisjoint(agents) or layout != self._layout:
            self.disconnect()  # Another run: let go of the old one's connections.
            with paused_gc():
                self.catalog = Catalog(tables)
            self._layout = layout
            self.on_this_host = all(urlsplit("//" + each.manifest_endpoint).hostname == self._host for each in shards)
        self._agents |= agents
        return tables

    def _download(self, job: Job[Any], shards: Sequence[pb.Shard], timeouts: Timeouts) -> None:
        total = 0
        for shard, data in self.ranks.manifests(job, shards, timeouts):
            total += len(data)
            try:
                if total > MAX_MANIFEST_BYTES:
                    raise PullError(f"the version's manifests take more than {MAX_MANIFEST_BYTES >> 20} MiB")
                with paused_gc():
                    parsed = manifest.decode(data, shard.manifest_digest, shard.manifest_endpoint)
                    self._tables[shard.manifest_digest] = SlotTable(parsed)
            except PullError as error:
                raise SourceError(shard, error) from None

    def route(self, transport_name: str, wanted: Wanted, direct: bool) -> Route:
        """The plan for filling `wanted` from a version with the layout of `catalog`."""
        key = (direct, wanted.key) if isinstance(wanted, Targets) else wanted
        route = next((route for route in self._routes if route.serves(key)), None)
        if route is None:
            route = self._new_route(key, transport_name, wanted, direct)
        else:
            self._routes.remove(route)
        self._routes.append(route)
        return route

    def _new_route(self, key: object, transport_name: str, wanted: Wanted, direct: bool) -> Route:
        transport_class = find_transport(transport_name)
        catalog = self.catalog
        with paused_gc():
            if isinstance(wanted, Targets):
                slices = wanted.slices(catalog.specs, catalog.ties)
                self._keep_routes(_PLANS_KEPT - 1)
                host_tensors = None
                landing = Landing(catalog, slices, direct)
            else:
                # Parts of a version are asked for in order to save memory, so they do not pile up.
                kept = _PLANS_KEPT - 1 if wanted is None else 0
                host_tensors = HostTensors(catalog, wanted or catalog.specs, spare=self._keep_routes(kept))
                landing = Landing(catalog, host_tensors.slices(), direct=True)
        return self._with_legs(key, transport_class, landing, host_tensors)

    def portion_routes(self, transport_name: str, portions: Sequence[Portion]) -> list[Route]:
        """The plans for these portions. Those of any others are dropped."""
        transport_class = find_transport(transport_name)
        for portion in self._portion_routes.keys() - set(portions):
            self._portion_routes.pop(portion).release()
        with paused_gc():
            for portion in portions:
                if portion not in self._portion_routes:
                    landing = Landing(self.catalog, portion.slices, portion.direct, portion.scratch)
                    self._portion_routes[portion] = self._with_legs(portion, transport_class, landing, None)
        return [self._portion_routes[portion] for portion in portions]

    def _with_legs(
        self, key: object, transport_class: type[Transport], landing: Landing, host_tensors: HostTensors | None
    ) -> Route:
        self.plans_made += 1
        if self.transport is None:
            self.transport = transport_class(self._host)
        to_scratch = Leg(self.transport, landing, direct=False)
        to_slices = Leg(self.transport, landing, direct=True)
        return Route(key, landing, host_tensors, to_scratch, to_slices)

    def _keep_routes(self, count: int) -> HostTensors | None:
        """Drop the others. Returns the host memory of the last one dropped."""
        spare = None
        while len(self._routes) > count:
            route = self._routes.pop(0)
            route.release()
            spare = route.host_tensors
        return spare

    def disconnect(self) -> None:
        """Drop the connections, then the memory that they may still be writing to."""
        if self.transport:
            self.transport.close()
        self.transport = None
        self.ranks.close()
        self._routes = []
        self._portion_routes = {}
        self._agents = set()
