"""Reading the shards of a leased version, reusing manifests, plans, memory and connections from earlier ones."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from mx_plugins.errors import PullError
from mx_plugins.layout.bulk import paused_gc
from mx_plugins.protocol import manifest
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.rpc import SLOT, Client, Code, RpcError
from mx_plugins.protocol.timing import Deadline
from mx_plugins.subscribe.catalog import Catalog, Table
from mx_plugins.subscribe.fresh import Fresh
from mx_plugins.subscribe.plan import Plan
from mx_plugins.subscribe.sources import SourceError, Sources
from mx_plugins.subscribe.targets import Targets
from mx_plugins.transport.base import ReadError, Transport
from mx_plugins.transport.registry import find_transport

Tensors = Mapping[str, torch.Tensor]
Wanted = Targets | tuple[str, ...] | None
"""The caller's tensors; or new ones, for some names or for all."""

MAX_MANIFEST_BYTES = 512 << 20
"""For all of a version's manifests together."""
_KEPT = 2
"""Of plans, and of each plan's prepared transfers: enough for a reader or a trainer that alternates two buffers."""


class _Route:
    """A plan whose memory is registered, with the transfers prepared for it."""

    def __init__(self, key: object, plan: Plan, fresh: Fresh | None, transport: Transport) -> None:
        self.key, self.plan, self.fresh, self._transport = key, plan, fresh, transport
        self._registration = transport.register(plan.memory)
        self._transfers: dict[object, Any] = {}

    def read(self, tables: Sequence[Table], waiting: Callable[[str], None]) -> None:
        key = tuple(table.address_key for table in tables)
        if key not in self._transfers:
            if len(self._transfers) == _KEPT:
                self._transport.release(self._transfers.pop(next(iter(self._transfers))))
            self._transfers[key] = self._transport.prepare(list(self.plan.batches(tables)))
        self.plan.synchronize()
        self._transport.read(self._transfers[key], waiting)

    def close(self) -> None:
        for transfer in self._transfers.values():
            self._transport.release(transfer)
        self._transport.deregister(self._registration)


class Puller:
    def __init__(self, host: str) -> None:
        self._host = host
        self._tables: dict[str, Table] = {}
        """By manifest digest, least recently used first."""
        self._layouts: list[bytes] = []
        self._catalog: Catalog
        self.transport: Transport | None = None
        self._routes: list[_Route] = []
        self._peers: set[str] = set()
        self._ranks: dict[str, Client] = {}
        self.plans_made = 0
        self.wrote_targets = False
        """Set once the transport may have written to the caller's own tensors."""

    def catalog(self, sources: Sources) -> Catalog:
        sources.attempt(lambda shards, deadline: self._load(sources, shards, deadline))
        return self._catalog

    def fetch(self, sources: Sources, wanted: Wanted, direct: bool = False) -> tuple[Plan, Tensors]:
        """Read one replica of each slot. Returns the plan to install, and the tensors that it fills."""

        def read(shards: list[pb.Shard], deadline: Deadline) -> tuple[Plan, Tensors]:
            tables = self._load(sources, shards, deadline)
            by_peer = {table.header.agent_name: shard for table, shard in zip(tables, shards, strict=True)}
            route = self._route(tables[0].header.transport, wanted, direct)
            self.wrote_targets |= direct and route.fresh is None
            try:
                route.read(tables, self._watch(sources, by_peer, deadline))
            except BaseException as error:
                self.close()
                if isinstance(error, ReadError):
                    raise SourceError(by_peer[error.peer], error) from None
                raise
            live = (by_peer[table.header.agent_name] for table in tables if table.header.live)
            sources.must_confirm |= {shard.worker_id: shard for shard in live}
            if route.fresh:
                return route.plan, route.fresh.lend()
            assert isinstance(wanted, Targets)
            return route.plan, wanted.tensors

        return sources.attempt(read)

    def confirm(self, sources: Sources) -> None:
        """A rank that stops serving its live weights cannot keep them from changing, whatever leases there are."""
        for shard in sources.must_confirm.values():
            try:
                self._ask(shard, sources.patience)
            except RpcError as error:
                raise SourceError(shard, f"it no longer vouches for its live weights: {error}") from None

    def _ask(self, shard: pb.Shard, timeout: float) -> None:
        if shard.manifest_endpoint not in self._ranks:
            self._ranks[shard.manifest_endpoint] = Client(SLOT, shard.manifest_endpoint)
        self._ranks[shard.manifest_endpoint].call("Serves", timeout, version_id=shard.version_id)

    def _watch(self, sources: Sources, by_peer: Mapping[str, pb.Shard], deadline: Deadline) -> Callable[[str], None]:
        """A frozen rank looks like a slow one to the transport. Where a mirror could step in, it is asked."""
        asked = time.monotonic()

        def waiting(peer: str) -> None:
            nonlocal asked
            if not deadline.left():
                raise ReadError(peer, f"it did not finish sending within {deadline.seconds:g} s")
            if time.monotonic() - asked > min(1.0, sources.patience) and sources.has_mirror(by_peer[peer]):
                asked = time.monotonic()
                try:
                    self._ask(by_peer[peer], sources.patience)
                except RpcError as error:
                    if error.code is not Code.UNIMPLEMENTED:  # As ModelExpress's own trainers answer.
                        raise ReadError(peer, str(error)) from None

        return waiting

    def _load(self, sources: Sources, shards: list[pb.Shard], deadline: Deadline) -> list[Table]:
        """The shards' tables, with the catalog brought up to date."""
        sizes: list[int] = []

        def load(shard: pb.Shard) -> None:
            try:
                timeout = deadline.left(sources.patience if sources.has_mirror(shard) else 3600)
                data = manifest.download(shard, max(timeout, 0.25))
                sizes.append(len(data))
                if sum(sizes) > MAX_MANIFEST_BYTES:
                    raise PullError(f"the version's manifests take more than {MAX_MANIFEST_BYTES >> 20} MiB")
                with paused_gc():
                    parsed = manifest.decode(data, shard.manifest_digest, shard.manifest_endpoint)
                    self._tables[shard.manifest_digest] = Table(parsed)
            except (PullError, RpcError) as error:
                raise SourceError(shard, error) from None

        if unknown := [shard for shard in shards if shard.manifest_digest not in self._tables]:
            with ThreadPoolExecutor(16, "mx-manifest") as pool:
                list(pool.map(load, unknown))
        for shard in shards:
            self._tables[shard.manifest_digest] = self._tables.pop(shard.manifest_digest)
        self._tables = dict(list(self._tables.items())[-2 * _KEPT * len(shards) :])
        tables = [self._tables[shard.manifest_digest] for shard in shards]
        peers, layouts = {table.header.agent_name for table in tables}, [table.layout_key for table in tables]
        if self._peers.isdisjoint(peers) or layouts != self._layouts:
            self.close()  # Another run: let go of the old one's connections.
            with paused_gc():
                self._catalog, self._layouts = Catalog(tables), layouts
        self._peers |= peers
        return tables

    def _route(self, transport: str, wanted: Wanted, direct: bool) -> _Route:
        key = (direct, wanted.key) if isinstance(wanted, Targets) else wanted
        route = next((old for old in self._routes if old.key == key and not (old.fresh and old.fresh.in_use)), None)
        if route is None:
            # Parts of a version are asked for in order to save memory, so they do not pile up.
            spare = None
            while len(self._routes) >= (1 if isinstance(wanted, tuple) else _KEPT):
                spare = self._routes[0].fresh
                self._routes.pop(0).close()
            kind = find_transport(transport)
            with paused_gc():
                if isinstance(wanted, Targets):
                    fresh, plan = None, Plan(self._catalog, wanted.named_as_in(self._catalog), direct)
                else:
                    fresh = Fresh(self._catalog, wanted or self._catalog.kinds, spare)
                    plan = Plan(self._catalog, fresh.targets(), direct=True)
            del spare
            self.plans_made += 1
            self.transport = self.transport or kind(self._host)
            route = _Route(key, plan, fresh, self.transport)
        else:
            self._routes.remove(route)
        self._routes.append(route)
        return route

    def close(self) -> None:
        """Drop the connections, then the memory that they may still be writing to."""
        for connection in filter(None, (self.transport, *self._ranks.values())):
            connection.close()
        self.transport, self._routes, self._peers, self._ranks = None, [], set(), {}
